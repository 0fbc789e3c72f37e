from typing import Any


def sliding(arguments: dict[str, Any], result: None) -> dict[str, Any]:
    return {
        "q": arguments["Q"],
        "k": arguments["K"],
        "v": arguments["V"],
        "out": arguments["Out"],
        "qkv_format": "bhsd",
        "window_size": (arguments["keys"] - 1, 0),
    }
