"""Fetches the file of an `http_file`, and accepts it only with the declared SHA-256."""

from __future__ import annotations

import shutil
from http.client import HTTPException
from urllib.parse import quote
from urllib.request import Request, urlopen

from buildtc.artifacts.blobs import map_file, sha256
from buildtc.cache.scratch import Scratch
from buildtc.errors import BuildtcError
from buildtc.stages.signature import Inputs, Outcome, Params

_TIMEOUT_SECONDS = 60  # Of silence, not of the whole download.


def run(params: Params, inputs: Inputs) -> Outcome:
    url, hint = params["url"], params["hint"]
    with Scratch("download") as scratch, open(f"{scratch}/file", "wb") as file:
        try:
            request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "buildtc"})
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                shutil.copyfileobj(response, file, 1 << 20)
                if response.length:
                    raise HTTPException(f"the connection closed with {response.length} bytes to go")
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error) if not hasattr(error, "code") else error
            raise BuildtcError(f"cannot download {url}: {cause}. {hint or 'Check the URL and the network.'}") from None
        file.flush()
        content = map_file(file.name)
    if (found := sha256(content)) != params["sha256"]:
        raise BuildtcError(
            f"{url} has sha256 {found}, not {params['sha256']}. If you trust the new file, change the rule. {hint}"
        )
    return None, {"file": content}
