"""`capcli serve`"""

from typing import Any

from capcli.cli.options import add_options
from capcli.config.inference import ServeOptions
from capcli.errors import check_extra


@add_options(ServeOptions, json=False)
def serve(explicit_options: dict[str, Any]) -> None:
    """Serve a model over HTTP, with a web page for interactive use.

    Example: capcli serve --model flickr8k-soft --port 8000
    """
    options = ServeOptions.from_keywords(**explicit_options)
    for module in ("fastapi", "uvicorn", "python_multipart"):
        check_extra("serve", module, "The server")
    from capcli.server.startup import serve

    serve(options)
