"""Bounds on what one request may ask for. docs/api.md lists them."""

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 500_000  # brackets and braces in a body
MAX_MESSAGES = 16_384
MAX_PROMPTS = 2048
MAX_N = 1024
MAX_CHOICES = 4096  # prompts times n
MAX_PROMPT_TOKENS = 32_000_000  # summed over the choices
MAX_PROMPT_LOGPROBS = 2_000_000  # entries, summed over the choices
MAX_ECHO_CHARS = 64_000_000  # summed over the choices
MAX_INPUT_CHARS = 64_000_000  # summed over a pooling request, whose template may repeat its query
MAX_TOKENIZE_CHARS = 2_000_000  # or eight for each token of the context, if that is more
MAX_STOP_STRINGS = 256
MAX_BAD_WORDS = 1024
MAX_GRAMMAR_BYTES = 256 << 10  # of a schema, a regex, a grammar, or all enforced tools
MAX_PHRASE_CHARS = 1024  # of a stop string, a bad word or a cache salt
MAX_IMAGE_PIXELS = 1 << 26
MAX_IMAGE_SIDE = 65_535
MAX_MEDIA_BYTES = 64 << 20  # of a request's files and downloads
