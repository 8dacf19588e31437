"""Settings for three callers: two with a model each, and one with none."""

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("alice", "bob", "carol")}


def callers(home):
    for name, token in TOKENS.items():
        (home / f"{name}.token").write_text(token)
    named = {name: {"token_file": home / f"{name}.token"} for name in TOKENS}
    for name in ("alice", "bob"):
        named[name]["models"] = [f"{name}s-*"]
    return {"callers": named, "models": {"alices-model": "demo", "bobs-model": "demo"}}
