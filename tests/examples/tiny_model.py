"""Saves a tiny language model with a real tokenizer: `tiny_model.py FOLDER`."""

import sys

from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests.examples.support import TOKENIZER

plain = Tokenizer.from_pretrained(TOKENIZER)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<|endoftext|>")
tokenizer.save_pretrained(sys.argv[1])
GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1)).save_pretrained(sys.argv[1])
