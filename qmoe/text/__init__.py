"""Text files and tokens, for the rest of the library. Nothing here is public."""

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.text._files import is_json_lines
from qmoe.text._reasoning import ANSWER, Marks, Piece, find_marks, split_reply
from qmoe.text._stop_strings import StopStrings
from qmoe.text._tokenizer import TOKENIZER_FILES, Messages, Tokenizer
from qmoe.text._windows import Text, Windows, check_same_tokens

__all__: list[str] = []
