"""Makes something happen at a chosen point of a run."""

from support.runs import qtrain_command


def before_call(number, owner, name, action, patch=setattr):
    function, calls = getattr(owner, name), iter(range(1, 10**6))

    def preceded(*arguments, **options):
        if next(calls) == number:
            action()
        return function(*arguments, **options)

    patch(owner, name, preceded)


def train_after(prelude, settings, *flags):
    if prelude:
        prelude()
    qtrain_command("train", *flags, **settings)
