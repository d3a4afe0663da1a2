"""Every place in a JSON value, as its container and its key, for tests that damage one."""


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])
