"""A Twilio voice webhook that verifies callers with a Voxkin service. See docs/streams.md.

Each caller is enrolled under their phone number, such as +15550100. Set the variables that `main` reads, and
make WEBHOOK_URL/call the phone number's voice webhook.

    pip install fastapi httpx python-multipart uvicorn
    python examples/twilio_webhook.py
"""

import base64
import hmac
import os
from typing import Annotated
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import httpx
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request, Response

POLL_SECONDS = 1
MAX_POLL_COUNT = 20
NOT_VERIFIED = "<Say>Your voice could not be verified.</Say><Hangup/>"


def build_twiml(content: str) -> Response:
    return Response(f"<Response>{content}</Response>", media_type="text/xml")


def create_app(
    voxkin: httpx.Client, *, key: str, auth_token: str, webhook_url: str, stream_url: str
) -> FastAPI:
    """`voxkin` has the service's base URL, which ends in /v1. `key` has the scope `verify`."""
    app = FastAPI()
    headers = {"Authorization": f"Bearer {key}"}

    async def authenticate_caller(request: Request) -> str:
        """Return the caller's number if Twilio signed the request. The response contains the key."""
        form = {name: str(value) for name, value in (await request.form()).items()}
        query = f"?{request.url.query}" if request.url.query else ""
        fields = "".join(name + form[name] for name in sorted(form))
        digest = hmac.digest(
            auth_token.encode(), f"{webhook_url}{request.url.path}{query}{fields}".encode(), "sha1"
        )
        if not hmac.compare_digest(
            base64.b64encode(digest), request.headers.get("x-twilio-signature", "").encode()
        ):
            raise HTTPException(403, "X-Twilio-Signature is invalid.")
        return form["From"]

    def build_poll(stream_id: str, poll_count: int) -> str:
        url = f"{webhook_url}/result?stream_id={stream_id}&poll_count={poll_count}"
        return f'<Pause length="{POLL_SECONDS}"/><Redirect>{escape(url)}</Redirect>'

    @app.post("/call")
    def start_verification(speaker: Annotated[str, Depends(authenticate_caller)]) -> Response:
        response = voxkin.post(f"/speakers/{quote(speaker, safe='')}/challenges", headers=headers)
        if response.is_error:  # the caller is not enrolled, or is locked out
            return build_twiml(NOT_VERIFIED)
        challenge = response.json()
        values = {"key": key, "speaker": speaker, "challenge": challenge["id"]}
        parameters = "".join(f'<Parameter name="{name}" value={quoteattr(values[name])}/>' for name in values)
        # The stream starts after the prompt, so that it does not contain the prompt's echo.
        return build_twiml(
            f"<Say>Please repeat: {escape(', '.join(challenge['prompt'].split()))}</Say>"
            f"<Start><Stream url={quoteattr(stream_url)}>{parameters}</Stream></Start>"
            + build_poll(challenge["id"], 1)
        )

    @app.post("/result")
    def report_result(
        speaker: Annotated[str, Depends(authenticate_caller)], stream_id: str, poll_count: int
    ) -> Response:
        response = voxkin.get(f"/streams/{quote(stream_id, safe='')}", headers=headers)
        result = response.json() if response.is_success else {}  # 404 until the caller speaks
        if result.get("decision") == "accept" and result["speaker"] == speaker:
            # Continue the call here. Before a sensitive action, read the result again: it can be revoked.
            return build_twiml("<Say>You are verified.</Say>")
        if result.get("ended") or poll_count >= MAX_POLL_COUNT:
            return build_twiml(NOT_VERIFIED)
        return build_twiml(build_poll(stream_id, poll_count + 1))

    return app


def main() -> None:
    with httpx.Client(base_url=f"{os.environ['VOXKIN_URL']}/v1") as voxkin:
        app = create_app(
            voxkin,
            key=os.environ["VOXKIN_VERIFY_KEY"],
            auth_token=os.environ["TWILIO_AUTH_TOKEN"],
            webhook_url=os.environ["WEBHOOK_URL"].removesuffix("/"),
            stream_url=os.environ["VOXKIN_TWILIO_STREAM_URL"],
        )
        uvicorn.run(app, port=int(os.environ.get("PORT", "8001")))


if __name__ == "__main__":
    main()
