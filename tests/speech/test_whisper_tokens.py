import numpy as np
import pytest

from foredraft.core.errors import InputError, ModelError
from foredraft.speech.whisper_tokens import WhisperTokens, language_code

NAMES = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]


def whisper_tokens(end=50_257, names=NAMES, **written):
    vocabulary = {f"<|{name}|>": end + index for index, name in enumerate(names)}
    return WhisperTokens("the model", written, vocabulary, end + 1)


@pytest.mark.parametrize("name", ["de", "DE", "German", " german "])
def test_a_language_goes_by_code_or_name(name):
    assert language_code(name) == "de"


@pytest.mark.parametrize("name", ["Klingon", "", 7])
def test_an_unknown_language_lists_the_known(name):
    with pytest.raises(InputError, match=r"has no language .* de, el, en"):
        language_code(name)


def test_an_older_checkpoint_takes_its_tokens_from_the_tokenizer():
    older, logits = whisper_tokens(), np.zeros(50_300)
    logits[[5, 50_260]] = 9, 1
    assert older.resolve_language(None, translate=True) is None
    assert older.detect_language(logits) == "de"
    assert older.prompt("de", translate=True, timed=True) == [50_258, 50_260, 50_261]
    assert older.prompt("en", translate=False, timed=False) == [50_258, 50_259, 50_262, 50_263]
    with pytest.raises(InputError, match=r"does not support French.* de, en"):
        older.resolve_language("fr", translate=False)


@pytest.mark.parametrize(
    "written",
    [{"language": "<|de|>"}, {"language": "german"}, {"forced_decoder_ids": [[1, 50_260]]}],
)
def test_a_tuned_models_language_holds_unless_another_is_given(written):
    assert whisper_tokens(**written).resolve_language(None, translate=False) == "de"
    assert whisper_tokens(**written).resolve_language("en", translate=False) == "en"


@pytest.mark.parametrize("written", [{}, {"is_multilingual": False}])
def test_an_english_only_model_gets_no_language_token(written):
    english = whisper_tokens(50_256, **written)
    assert (
        english.resolve_language(None, translate=False)
        == english.resolve_language("en", translate=False)
        == "en"
    )
    assert english.prompt("en", translate=False, timed=False) == [50_257, 50_262]
    for language, translate in (("de", False), (None, True)):
        with pytest.raises(InputError, match="is English-only"):
            english.resolve_language(language, translate)


def test_a_tokenizer_that_is_not_whispers_is_refused():
    with pytest.raises(ModelError, match="lacks Whisper's"):
        whisper_tokens(names=NAMES[:2])
