"""Settings for named callers."""

EVERYTHING = {kind: ["*"] for kind in ("models", "loras", "embeddings", "add_ons")}


def token_of(name):
    return f"{name}-0123456789abcdef"


def token_file(home, name):
    (file := home / f"{name}.token").write_text(token_of(name))
    return file


def callers(home, **tables):
    return {name: {"token_file": token_file(home, name), **each} for name, each in tables.items()}
