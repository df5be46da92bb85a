"""Between text and tokens: the tokenizer, chat templates, stop strings, tools and grammars."""
