"""The CPU, told to pad, to replay and to run ahead as a GPU does. As a module it is `tokenloom` on that device."""

from dataclasses import replace

import pytest

from tokenloom_worker.startup import stage as loading


def overlap(patch, depth=2):
    """Returns a list that gets the result of each replay."""
    open_device, replayed = loading.open_device, []

    def capture(functions):
        for function in functions:
            function.prepare()
            function.run()
        return [lambda run=function.run: replayed.append(run()) or replayed[-1] for function in functions]

    def opened(*arguments):
        device = open_device(*arguments)
        return replace(device, queue=replace(device.queue, depth=depth), capture=capture)

    patch.setattr(loading, "open_device", opened)
    return replayed


if __name__ == "__main__":
    from tokenloom.cli.main import main

    overlap(pytest.MonkeyPatch())
    main()
