import numpy as np
import pytest

from foredraft.core.errors import InputError, ModelError
from foredraft.speech.whisper_tokens import WhisperTokens, language_code

NAMES = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]


def dialect(end=50_257, names=NAMES, **written):
    vocabulary = {f"<|{name}|>": end + index for index, name in enumerate(names)}
    return WhisperTokens("the model", written, vocabulary, end + 1)


@pytest.mark.parametrize("name", ["de", "DE", "German", " german "])
def test_a_language_goes_by_code_or_name(name):
    assert language_code(name) == "de"


@pytest.mark.parametrize("name", ["Klingon", "", 7])
def test_an_unknown_language_lists_the_known(name):
    with pytest.raises(InputError, match=r"knows no language .* de, el, en"):
        language_code(name)


def test_an_older_checkpoint_takes_its_tokens_from_the_tokenizer():
    older, logits = dialect(), np.zeros(50_300)
    logits[[5, 50_260]] = 9, 1
    assert older.settle(None, translate=True) is None
    assert older.likeliest_language(logits) == "de"
    assert older.prompt("de", translate=True, timed=True) == [50_258, 50_260, 50_261]
    assert older.prompt("en", translate=False, timed=False) == [50_258, 50_259, 50_262, 50_263]
    with pytest.raises(InputError, match=r"does not know French.* de, en"):
        older.settle("fr", translate=False)


@pytest.mark.parametrize(
    "written",
    [{"language": "<|de|>"}, {"language": "german"}, {"forced_decoder_ids": [[1, 50_260]]}],
)
def test_a_tuned_models_language_holds_unless_another_is_given(written):
    assert dialect(**written).settle(None, translate=False) == "de"
    assert dialect(**written).settle("en", translate=False) == "en"


@pytest.mark.parametrize("written", [{}, {"is_multilingual": False}])
def test_an_english_only_model_gets_no_language_token(written):
    english = dialect(50_256, **written)
    assert english.settle(None, translate=False) == english.settle("en", translate=False) == "en"
    assert english.prompt("en", translate=False, timed=False) == [50_257, 50_262]
    for language, translate in (("de", False), (None, True)):
        with pytest.raises(InputError, match="knows only English"):
            english.settle(language, translate)


def test_a_tokenizer_that_is_not_whispers_is_refused():
    with pytest.raises(ModelError, match="lacks Whisper's"):
        dialect(names=NAMES[:2])
