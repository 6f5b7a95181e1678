from api.conftest import llm, target

__all__ = ["llm", "target"]
