"""The routes for recordings with several speakers. Both can name enrolled speakers, as `identify` does."""

from fastapi import APIRouter, Request

from voxkin.diarization.turns import Diarization, SpeakerSearch
from voxkin.frontend.reader import read_conversation
from voxkin.kernels.executor import Workers
from voxkin.service.dependencies import Context, IdentifyCaller, ServiceContext
from voxkin.service.routes import ERROR_RESPONSES
from voxkin.service.uploads import Upload, build_upload_schema
from voxkin.store.audit import AuditRecord, Caller

DIARIZATION_FIELDS = ("num_speakers", "identify")
ONE_THREAD = Workers(1)  # the service runs requests in parallel instead

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES)


@router.post("/diarize", name="diarize", openapi_extra=build_upload_schema(*DIARIZATION_FIELDS))
async def diarize_recording(context: Context, caller: IdentifyCaller, request: Request) -> Diarization:
    """Find who speaks when. The channels are mixed, unless `channel` selects one."""
    async with context.upload_limiter.receive_upload(request, *DIARIZATION_FIELDS) as upload:
        return await context.run_inference_task(lambda: _diarize_upload(context, caller, upload))


@router.post(
    "/speakers/{name:path}/search", name="search", openapi_extra=build_upload_schema(multiple_files=True)
)
async def search_speaker(
    context: Context, caller: IdentifyCaller, name: str, request: Request
) -> SpeakerSearch:
    """Find where this speaker talks in each file. The channels are mixed, unless `channel` selects one."""
    async with context.upload_limiter.receive_upload(request) as upload:
        return await context.run_inference_task(lambda: _search_upload(context, caller, name, upload))


def _diarize_upload(context: ServiceContext, caller: Caller, upload: Upload) -> Diarization:
    speaker_count = upload.get_integer("num_speakers")
    identify = upload.get_boolean("identify")
    [audio] = upload.decode_recordings(expected_count=1, read=read_conversation)
    result = context.verifier.diarize(
        audio, num_speakers=speaker_count, identify=identify, workers=ONE_THREAD
    )
    records = [
        AuditRecord(caller, "diarize", speaker.name, "accept", speaker.llr)
        for speaker in result.speakers
        if speaker.name
    ]
    for record in records or [AuditRecord(caller, "diarize", None)]:
        context.challenge_verifier.add_audit_record(record)
    [read_options] = upload.parse_read_options()
    return result.shift_times(read_options.start)


def _search_upload(context: ServiceContext, caller: Caller, name: str, upload: Upload) -> SpeakerSearch:
    recordings = upload.decode_recordings(read=read_conversation)
    result = context.verifier.search(name, recordings, workers=ONE_THREAD)
    matches = []
    for match, read_options in zip(result.recordings, upload.parse_read_options(), strict=True):
        record = AuditRecord(caller, "search", result.name, match.decision, match.llr, match.reason)
        context.challenge_verifier.add_audit_record(record)
        context.metrics.decisions.labels("search", match.decision).inc()
        matches.append(match.shift_times(read_options.start))
    return SpeakerSearch(result.name, matches)
