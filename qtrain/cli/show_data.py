"""What `qtrain data` does: prints each example as the trainer sees it."""

import json

from qtrain.data.encoding import Encoder
from qtrain.settings import ShowDataSettings
from qtrain.settings.data import each_of
from qtrain.training import inputs
from qtrain.training.new_tokens import add_tokens
from qtrain.training.tokenizer import load_tokenizer


def show_data(settings: ShowDataSettings) -> None:
    settings = inputs.resolve(settings)
    tokenizer = load_tokenizer(settings)
    add_tokens(tokenizer, each_of(settings.new_tokens))
    for example in inputs.load_for_training(settings, Encoder(tokenizer, settings.template_date))[0]:
        text, trained = (
            tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
            for ids in (example.ids, example.ids[example.trained])
        )
        print(json.dumps({"text": text, "trained": trained}))
