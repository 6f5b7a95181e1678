"""Whether GGUF files give llama.cpp's token ids, on text in many scripts and on our own source."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from foredraft.hub.registry import open_checkpoint

ROOT = Path(__file__).parents[1]
TEXT = """\
It's 12,345.678 km; we'LL see.  Two  spaces,\ta tab,\r\nand trailing ones   \n\n
L'été dernier, où êtes-vous allés ? Größere Straßen führen über den Fluß. ¿Qué año es?
Сегодня идёт дождь. Σήμερα βρέχει. اليوم تمطر ١٢٣. היום יורד גשם. आज बारिश हो रही है १२३।
今天下雨了，气温是１８度。今日は雨です。오늘은 비가 옵니다. วันนี้ฝนตก Hôm nay trời mưa.
cafe\u0301 ﬁ ½ x² \u00a0\u3000\u200b 👩‍🔬🇩🇪 ∑ᵢ aᵢ ≤ √2 → ✓
"""  # noqa: RUF001


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokenize", required=True, help="the llama-tokenize program")
    args = parser.parse_args()
    sources = sorted([*ROOT.glob("native/*.cpp"), *ROOT.glob("src/foredraft/core/*.py")])
    text = TEXT + "".join(source.read_text() for source in sources)

    equal = True
    for file in args.files:
        command = [args.tokenize, "-m", file, "--stdin", "--ids", "--no-escape", "--log-disable"]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        theirs = json.loads(done.stdout)
        ours = open_checkpoint(file).tokenizer.encode(text, len(text), add_special_tokens=True)
        print(f"{file}: {len(theirs):,} tokens, {'equal' if ours == theirs else 'DIFFERENT'}")
        equal &= ours == theirs
    sys.exit(not equal)


if __name__ == "__main__":
    main()
