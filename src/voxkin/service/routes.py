"""The routes under /v1. Each parses its request, calls one workflow and returns the result.

A route's `name` is public: it is the `route` label of the metrics and part of the OpenAPI operation id. Its
docstring is its description at /docs.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from voxkin.errors import InputError
from voxkin.frontend.audio import Audio
from voxkin.inference.verdict import Verdict
from voxkin.service.challenge_response import Challenge
from voxkin.service.dependencies import (
    AdminCaller,
    BearerToken,
    Context,
    EnrollCaller,
    IdentifyCaller,
    MetricsCaller,
    ServiceContext,
    VerifyCaller,
    authorize_key,
)
from voxkin.service.error_responses import ErrorResponse, HttpError
from voxkin.service.metrics import ServiceMetrics
from voxkin.service.uploads import Upload, build_upload_schema
from voxkin.store.audit import AuditRecord, Caller
from voxkin.workflows.enrollment import Enrollment
from voxkin.workflows.identification import Identification
from voxkin.workflows.speakers import (
    SpeakerInfo,
    build_unknown_speaker_error,
    format_timestamp,
    normalize_speaker_name,
)

ENROLLMENT_FIELDS = ("text", "language", "consent", "force", "exclude_speaker")
VERIFICATION_FIELDS = ("challenge", "prompt", "exclude_speaker")
IDENTIFICATION_FIELDS = ("group", "closed_set")
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse, "description": "An error"} for status in ("4XX", 422, 503)
}
PageSize = Annotated[int, Query(ge=1, le=1000)]
AuditEntryId = Annotated[int | None, Query(ge=1, le=2**53)]

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


@dataclass(frozen=True)
class Health:
    """`challenge_required` is false if the service was started with --text-independent."""

    status: str
    challenge_required: bool


@dataclass(frozen=True)
class SpeakerPage:
    """`next` is the `after` parameter of the next page, or null on the last page."""

    speakers: list[SpeakerInfo]
    next: str | None


@dataclass(frozen=True)
class AuditEntry:
    """One decision or change. `at` is an ISO 8601 time. `role` is `admin`, or the scope that was used."""

    id: int
    at: str
    role: str
    action: str
    name: str | None
    decision: str | None
    llr: float | None
    reason: str | None
    key_name: str | None


@dataclass(frozen=True)
class AuditPage:
    """`next` is the `before` parameter of the next page, or null on the last page."""

    entries: list[AuditEntry]
    next: int | None


@router.get("/health", name="health")
async def get_health(context: Context) -> Health:
    """Report that this process is responding. It needs no key, and does not query the store."""
    return Health("ok", challenge_required=not context.text_independent)


@router.get("/speakers", name="list_speakers")
async def list_speakers(
    context: Context, _caller: AdminCaller, after: str | None = None, limit: PageSize = 100
) -> SpeakerPage:
    """List the enrolled speakers, sorted by name. Pass `next` as `after` to get the next page."""
    # The extra row shows whether there is a next page.
    speakers = await context.run_database_task(
        lambda: context.verifier.speakers.all(after=after, limit=limit + 1)
    )
    next_after = speakers[limit - 1].name if len(speakers) > limit else None
    return SpeakerPage(speakers[:limit], next_after)


@router.get("/speakers/{name:path}/challenges", name="challenge_by_get", include_in_schema=False)
async def handle_challenges_get(
    request: Request, context: Context, token: BearerToken, name: str
) -> SpeakerInfo:
    """Answer 405 to a GET that should be a POST, unless the slash was percent-encoded as part of a name."""
    if request.scope["raw_path"].endswith(b"/challenges"):
        raise HttpError(405, "method_not_allowed", "request a challenge with POST.", {"Allow": "POST"})
    caller = await authorize_key(context, token.credentials if token else None, "admin")
    return await get_speaker(context, caller, f"{name}/challenges")


# `name` is a path parameter because it may contain slashes, which are decoded before routes are matched.
@router.get("/speakers/{name:path}", name="show_speaker")
async def get_speaker(context: Context, _caller: AdminCaller, name: str) -> SpeakerInfo:
    """Return a speaker's record."""
    return await context.run_database_task(lambda: context.verifier.speakers.show(name))


@router.delete("/speakers/{name:path}", name="delete_speaker", status_code=204)
async def delete_speaker(context: Context, caller: AdminCaller, name: str) -> None:
    """Delete a speaker and the voiceprint."""
    store = context.verifier.speakers.store
    if not await context.run_database_task(
        lambda: store.delete_speaker(normalize_speaker_name(name), caller)
    ):
        raise build_unknown_speaker_error(name)


@router.post(
    "/speakers/{name:path}/enrollments",
    name="enroll",
    openapi_extra=build_upload_schema(*ENROLLMENT_FIELDS, multiple_files=True),
)
async def enroll_speaker(context: Context, caller: EnrollCaller, name: str, request: Request) -> Enrollment:
    """Create a voiceprint or add recordings to it. If one recording is refused, none is stored."""
    async with context.upload_limiter.receive_upload(request, *ENROLLMENT_FIELDS) as upload:
        return await context.run_inference_task(lambda: _enroll_upload(context, caller, name, upload))


def _enroll_upload(context: ServiceContext, caller: Caller, name: str, upload: Upload) -> Enrollment:
    force = upload.get_boolean("force")
    consent = upload.get_value("consent")
    recordings = upload.decode_recordings()
    transcripts = upload.get_values("text")
    excluded_name = upload.get_value("exclude_speaker")
    return context.verifier.enroll(
        name,
        recordings,
        transcripts,
        language=upload.get_value("language") or None,
        force=force,
        consent=consent,
        exclude_speaker=excluded_name,
        caller=caller,
    )


@router.post("/speakers/{name:path}/challenges", name="challenge")
async def create_challenge(context: Context, _caller: VerifyCaller, name: str) -> Challenge:
    """Create a single-use random prompt for this speaker."""
    return await context.run_database_task(lambda: context.challenge_verifier.create_challenge(name))


@router.post(
    "/speakers/{name:path}/verify", name="verify", openapi_extra=build_upload_schema(*VERIFICATION_FIELDS)
)
async def verify_speaker(context: Context, caller: VerifyCaller, name: str, request: Request) -> Verdict:
    """Decide whether the audio is this speaker saying the challenge's prompt. A reject has status 200 too."""
    async with context.upload_limiter.receive_upload(request, *VERIFICATION_FIELDS) as upload:
        challenge_id = upload.get_value("challenge")
        prompt = upload.get_value("prompt")
        if challenge_id is None and not context.text_independent:
            message = "'challenge' is missing. Pass the id from POST /v1/speakers/NAME/challenges."
            raise HttpError(422, "challenge_required", message)
        if challenge_id and prompt:
            raise InputError(
                "'challenge' and 'prompt' are both set, but a challenge has a prompt. Omit 'prompt'."
            )

        def decode_recording() -> Audio:
            filter_audio = context.verifier.build_exclusion_filter(upload.get_value("exclude_speaker"), name)
            return filter_audio(upload.decode_recording())

        verdict = await context.run_inference_task(
            lambda: context.challenge_verifier.verify_response(
                name, decode_recording, caller, challenge_id, prompt, upload.arrival_time
            )
        )
    _count_decision(context.metrics, "verify", verdict.decision)
    return verdict


@router.post("/speakers/{name:path}/unlock", name="unlock", status_code=204)
async def unlock_speaker(context: Context, caller: AdminCaller, name: str) -> None:
    """Reset the speaker's failure count, which ends any lockout."""
    await context.run_database_task(lambda: context.challenge_verifier.unlock_speaker(name, caller))


@router.post("/identify", name="identify", openapi_extra=build_upload_schema(*IDENTIFICATION_FIELDS))
async def identify_speaker(context: Context, caller: IdentifyCaller, request: Request) -> Identification:
    """Find which enrolled speaker the audio is, if any. No prompt is checked, so a replay can be accepted."""
    async with context.upload_limiter.receive_upload(request, *IDENTIFICATION_FIELDS) as upload:
        group = upload.get_value("group")
        closed_set = upload.get_boolean("closed_set")
        result = await context.run_inference_task(
            lambda: context.verifier.identify(upload.decode_recording(), group=group, closed_set=closed_set)
        )
    best_llr = result.ranked[0].llr if result.ranked else None
    record = AuditRecord(caller, "identify", result.name, result.decision, best_llr, result.reason)
    await _write_audit_record(context, record)
    _count_decision(context.metrics, "identify", result.decision)
    return result


@router.post(
    "/compare", name="compare", openapi_extra=build_upload_schema(multiple_files=True, min_file_count=2)
)
async def compare_recordings(context: Context, caller: VerifyCaller, request: Request) -> Verdict:
    """Decide whether the two files in the field `audio` have the same speaker. No voiceprint is stored."""
    async with context.upload_limiter.receive_upload(request) as upload:
        verdict = await context.run_inference_task(
            lambda: context.verifier.compare(*upload.decode_recordings(expected_count=2))
        )
    record = AuditRecord(caller, "compare", None, verdict.decision, verdict.llr, verdict.reason)
    await _write_audit_record(context, record)
    _count_decision(context.metrics, "compare", verdict.decision)
    return verdict


@router.get("/audit", name="audit")
async def list_audit_entries(
    context: Context, _caller: AdminCaller, before: AuditEntryId = None, limit: PageSize = 100
) -> AuditPage:
    """List decisions and changes, newest first. Pass `next` as `before` to get the next page."""
    records = await context.run_database_task(
        lambda: context.challenge_verifier.list_audit_records(before, limit + 1)
    )
    entries = []
    for record_id, record in records.items():
        fields = vars(record) | record.caller._asdict()
        del fields["caller"]
        fields["at"] = format_timestamp(record.at)
        entries.append(AuditEntry(record_id, **fields))
    next_before = entries[limit - 1].id if len(entries) > limit else None
    return AuditPage(entries[:limit], next_before)


@router.get("/metrics", name="metrics", response_class=Response)
async def get_metrics(context: Context, _caller: MetricsCaller) -> Response:
    """Return this host's request and decision metrics in the Prometheus text format."""
    return Response(context.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)


async def _write_audit_record(context: ServiceContext, record: AuditRecord) -> None:
    await context.run_database_task(lambda: context.challenge_verifier.add_audit_record(record))


def _count_decision(metrics: ServiceMetrics, action: str, decision: str) -> None:
    metrics.decisions.labels(action, decision).inc()
