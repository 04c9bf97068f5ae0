"""The web page and /docs in Chromium. The tests share one server and one browser."""

import json
import re
import shutil
from importlib.util import find_spec

import httpx
import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

import voxkin
from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, check_layout, launch_chromium, serve_app
from tests.support.environment import skip_or_fail
from tests.support.serving import ADMIN_KEY, VERIFY_KEY, encode_demo_wav
from voxkin.checks.audio_quality import SOUND_CLASS_RESULTS
from voxkin.checks.multiple_speakers import MULTIPLE_SPEAKERS
from voxkin.frontend.quality import SoundClass
from voxkin.inference.verdict import INSUFFICIENT_EVIDENCE, NOT_CALIBRATED, VOICE_MATCH, VOICE_MISMATCH
from voxkin.service.api_keys import compute_key_digest, create_api_key, revoke_api_key
from voxkin.service.challenge_response import ChallengeVerifier
from voxkin.workflows.demo import DEMO_AUDIO_DIRECTORY, DEMO_PROMPT

NAME_WITH_MARKUP = "<img src=x onerror=\"document.title='run'\"></li>&amp;"
OPTION_PATTERN = re.compile(r"--\w|force|voxkin |coding|Pass ")


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    return voxkin.Verifier(store=tmp_path_factory.mktemp("page") / "voices.db")


@pytest.fixture(scope="module")
def base_url(verifier):
    """Every prompt is `DEMO_PROMPT`."""
    if not shutil.which("chromium") or not find_spec("fastapi_offline"):
        skip_or_fail("needs Chromium and the extra [server]")
    from voxkin.service.app import create_app

    key_digests = {"admin": compute_key_digest(ADMIN_KEY), "verify": compute_key_digest(VERIFY_KEY)}
    app = create_app(ChallengeVerifier(verifier), key_digests, text_independent=False, inference_threads=1)
    with pytest.MonkeyPatch.context() as patch, serve_app(app) as url:
        patch.setattr("voxkin.service.challenge_response.random_prompt", lambda: DEMO_PROMPT)
        yield url


@pytest.fixture(scope="module")
def microphone_path(tmp_path_factory):
    return tmp_path_factory.mktemp("microphone") / "microphone.wav"


@pytest.fixture(scope="module")
def browser_page(base_url, microphone_path):
    with launch_chromium(microphone_path) as browser:
        page = browser.new_page()
        page.set_default_timeout(90_000)
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@pytest.fixture(scope="module")
def enrolled_export(verifier, tmp_path_factory):
    """A speaker export with "alice", which is faster to import than to enroll again."""
    directory = tmp_path_factory.mktemp("export")
    source = voxkin.Verifier(verifier.model, directory / "voices.db")
    source.enroll("alice", sorted(DEMO_AUDIO_DIRECTORY.glob("enrol-*")))
    source.speakers.export(directory / "export.db")
    return directory / "export.db"


@pytest.fixture
def alice(verifier, enrolled_export):
    verifier.speakers.import_from(enrolled_export)
    return verifier.speakers.show("alice")


@pytest.fixture
def page(browser_page, base_url, verifier, microphone_path):
    """The page, signed in. A test must cause no script error, and no request to another server."""
    problems = []

    def record_error(error):
        problems.append(error)

    def record_foreign_request(request):
        if not request.url.removeprefix("blob:").startswith((base_url, "data:")):
            problems.append(request.url)

    page = browser_page
    page.on("pageerror", record_error)
    page.on("request", record_foreign_request)
    microphone_path.write_bytes(encode_demo_wav("impostor"))
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(base_url)
    submit_key(page, ADMIN_KEY)
    expect(page.get_by_text("Enroll a voice")).to_be_visible()
    yield page

    page.unroute_all(behavior="ignoreErrors")
    page.evaluate("sessionStorage.clear()")
    page.remove_listener("pageerror", record_error)
    page.remove_listener("request", record_foreign_request)
    for speaker in verifier.speakers.all():
        verifier.speakers.delete(speaker.name)
    assert problems == []


def activate_control(page, role, name):
    page.get_by_role(role, name=name).press("Enter")


def open_tab(page, name):
    activate_control(page, "link", name)
    expect(page.locator(f"#{name.lower()}-view")).to_be_visible()


def submit_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def get_name_input(page):
    return page.locator("[name=speaker]:visible")


def get_status(page):
    return page.locator(".status:visible")


def fill_enrollment_form(page, name):
    get_name_input(page).fill(name)
    page.get_by_role("checkbox").press("Space")


def wait_until_recording(page):
    expect(page.locator("meter:visible")).not_to_have_js_property("value", 0)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


def wait_until_idle(page):
    expect(page.locator("form:visible")).to_have_attribute("aria-busy", "false")


def record_demo_audio(page, microphone_path, demo_name, *, confirm_name=False):
    microphone_path.write_bytes(encode_demo_wav(demo_name))
    activate_control(page, "button", "Record")
    if confirm_name:
        activate_control(page, "button", "Yes")
    wait_until_recording(page)
    page.wait_for_timeout(1000 * voxkin.read_audio(microphone_path).duration + 500)
    page.keyboard.press("Enter")
    wait_until_idle(page)


def record_briefly(page):
    activate_control(page, "button", "Record")
    wait_until_recording(page)
    activate_control(page, "button", "Stop")


def select_comparison_files(page, first_path=DEMO_AUDIO_DIRECTORY / "enrol-1.opus"):
    page.get_by_label("First recording").set_input_files(first_path)
    page.get_by_label("Second recording").set_input_files(DEMO_AUDIO_DIRECTORY / "enrol-2.opus")


def build_verdict(outcome, llr=1.0):
    return {**outcome, "llr": llr, "threshold": 4.0, "words": None}


def stub_response(page, url_pattern, body, status=200):
    page.route(url_pattern, lambda route: route.fulfill(status=status, json=body))


def hold_next_request(page, url_pattern):
    """Return a function that waits for the next matching request, and returns its unanswered route."""
    routes = []
    page.route(url_pattern, lambda route: routes.append(route), times=1)

    def wait_for_route():
        for _ in range(1800):
            if routes:
                return routes[0]
            page.wait_for_timeout(50)
        raise AssertionError(f"no request matched {url_pattern}")

    return wait_for_route


def read_demo_samples(name):
    return voxkin.read_audio(DEMO_AUDIO_DIRECTORY / f"{name}.opus").resample(16000).samples


def test_page_enrolls_verifies_compares_and_deletes_by_keyboard(page, microphone_path, verifier):
    fill_enrollment_form(page, NAME_WITH_MARKUP)
    record_demo_audio(page, microphone_path, "enrol-3")
    expect(get_status(page)).to_contain_text("Enrolled")
    record_demo_audio(page, microphone_path, "enrol-1", confirm_name=True)
    expect(get_status(page)).to_contain_text("Enrolled")
    assert page.locator("progress").evaluate("bar => bar.value") > 0.4
    check_layout(page, "enroll")
    verifier.enroll(NAME_WITH_MARKUP, DEMO_AUDIO_DIRECTORY / "enrol-2.opus")  # faster than in real time

    open_tab(page, "Verify")
    for demo_name, expected_title, expected_reason, allowed_mismatch_counts in [
        ("owner", "Accepted", "the voice and the prompt match", [0]),
        ("impostor", "Rejected", "the voice does not match", range(7)),
        ("replay", "Rejected", "the prompt was not said", range(3, 20)),
    ]:
        record_demo_audio(page, microphone_path, demo_name)
        assert page.locator(".verdict h3, .reason").all_text_contents() == [expected_title, expected_reason]
        assert page.locator(".words .wrong").count() in allowed_mismatch_counts
        check_layout(page, demo_name)

    open_tab(page, "Compare")
    select_comparison_files(page)
    activate_control(page, "button", "Compare")
    expect(page.get_by_role("heading", name="Same speaker")).to_be_visible()
    check_layout(page, "compare")

    open_tab(page, "Speakers")
    expect(page.locator("#speaker-list strong")).to_have_text(NAME_WITH_MARKUP)
    check_layout(page, "speakers")
    assert page.locator("main img").count() == 0
    activate_control(page, "button", "Delete")
    expect(get_status(page)).to_have_text(f"Deleted {NAME_WITH_MARKUP}.")
    assert verifier.speakers.all() == []
    assert page.title() == "Voxkin"


def test_enroll_under_existing_name_asks_and_adds_nothing_by_default(page, verifier, alice):
    fill_enrollment_form(page, " alice ")
    activate_control(page, "button", "Record")
    expect(page.get_by_role("dialog")).to_contain_text("alice is already enrolled")
    check_layout(page, "name-exists")
    page.keyboard.press("Enter")

    expect(get_status(page)).to_contain_text("Enter another name")
    expect(get_name_input(page)).to_be_focused()
    expect(page.get_by_role("checkbox")).not_to_be_checked()
    assert verifier.speakers.show("alice") == alice


def test_enroll_with_name_taken_during_recording_asks(page, verifier, enrolled_export):
    fill_enrollment_form(page, "alice")
    activate_control(page, "button", "Record")
    wait_until_recording(page)
    verifier.speakers.import_from(enrolled_export)
    activate_control(page, "button", "Stop")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(get_status(page)).to_contain_text("Nothing was added")


def test_enroll_with_name_edited_during_recording_stops_and_keeps_name(page):
    wait_for_upload = hold_next_request(page, "**/enrollments?*")
    fill_enrollment_form(page, "bob")
    activate_control(page, "button", "Record")
    wait_until_recording(page)
    get_name_input(page).press("ControlOrMeta+a")
    page.keyboard.press("Backspace")
    page.keyboard.type("x")
    page.get_by_role("button", name="Stop").click()
    route = wait_for_upload()
    assert "/speakers/bob/" in route.request.url

    # Leaving the view does not cancel the upload, or hide its error.
    open_tab(page, "Speakers")
    route.fulfill(status=422, json={"error": {"code": "unusable_speech", "message": "too little speech."}})
    open_tab(page, "Enroll")
    expect(get_status(page)).to_have_text("too little speech.")
    expect(get_name_input(page)).to_be_editable()


def test_verdict_after_change_of_name_file_or_tab_is_cleared(page, alice):
    verdict = page.locator(".verdict")
    stub_response(page, "**/verify?*", build_verdict(VOICE_MISMATCH._asdict(), -1234.5))
    stub_response(page, "**/v1/compare", build_verdict(INSUFFICIENT_EVIDENCE._asdict()))
    open_tab(page, "Verify")
    get_name_input(page).fill("alice")
    record_briefly(page)
    expect(verdict).to_contain_text("Rejected")
    expect(verdict.get_by_role("heading")).to_be_in_viewport()
    check_layout(page, "extreme-score")
    get_name_input(page).press("x")
    assert verdict.count() == 0
    assert page.locator(".prompt:visible").text_content() == ""

    open_tab(page, "Compare")
    select_comparison_files(page)
    activate_control(page, "button", "Compare")
    expect(verdict).to_contain_text(re.compile("Insufficient evidence.*more speech", re.DOTALL))
    page.get_by_label("First recording").set_input_files(DEMO_AUDIO_DIRECTORY / "impostor.opus")
    assert verdict.count() == 0

    activate_control(page, "button", "Compare")
    expect(verdict).to_be_visible()
    open_tab(page, "Verify")
    open_tab(page, "Compare")
    assert verdict.count() == 0

    # A verdict that is still pending belongs to the previous file.
    wait_for_comparison = hold_next_request(page, "**/v1/compare")
    activate_control(page, "button", "Compare")
    wait_for_comparison()
    with page.expect_event("requestfailed"):
        select_comparison_files(page)
    wait_until_idle(page)
    assert page.locator("#compare-view .status").text_content() == ""


def test_sign_in_with_unusable_key_is_refused(page, verifier):
    database = verifier.speakers.store.database
    activate_control(page, "button", "Forget key")
    for key, expected_message in [
        ("wrong", "not valid"),
        (VERIFY_KEY, "lacks the scope"),
        ("ключ", "not valid"),
        (create_api_key(database, "sign-up", ["enroll", "verify"]), "lacks the scope"),
    ]:
        submit_key(page, key)
        expect(get_status(page)).to_contain_text(expected_message)
        assert page.locator("#app").is_hidden()
        assert page.evaluate("sessionStorage.length") == 0
    check_layout(page, "sign-in")

    submit_key(page, create_api_key(database, "operator", ["admin"]))
    open_tab(page, "Speakers")
    expect(page.locator("#speakers-view")).to_have_attribute("aria-busy", "false")
    revoke_api_key(database, "operator")
    activate_control(page, "link", "Verify")
    expect(page.get_by_text("That key is not valid.").filter(visible=True)).to_have_count(1)
    expect(page.get_by_label("API key")).to_be_focused()


def test_errors_name_no_command_or_option(page, verifier, alice, tmp_path):
    open_tab(page, "Compare")
    (tmp_path / "notes.txt").write_text("not audio")
    select_comparison_files(page, tmp_path / "notes.txt")
    activate_control(page, "button", "Compare")
    expect(get_status(page)).to_have_text("recording 1: not audio in a known format, or corrupt.")

    with pytest.raises(voxkin.InputError, match="--force") as mismatch:
        verifier.enroll("alice", DEMO_AUDIO_DIRECTORY / "impostor.opus")
    # The last code has no wording of its own on the page.
    for code, expected_text in [
        ("voice_mismatch", "voice differs"),
        ("invalid_input", "Omit the recording."),
    ]:
        stub_response(page, "**/v1/compare", {"error": {"code": code, "message": str(mismatch.value)}}, 422)
        activate_control(page, "button", "Compare")
        expect(get_status(page)).to_contain_text(expected_text)
        expect(get_status(page)).not_to_contain_text(OPTION_PATTERN)

    for decision, reason_code, reason in (
        NOT_CALIBRATED,
        MULTIPLE_SPEAKERS,
        SOUND_CLASS_RESULTS[SoundClass.TOO_FAST],
    ):
        assert OPTION_PATTERN.search(reason)
        outcome = {"decision": decision, "reason_code": reason_code, "reason": reason}
        stub_response(page, "**/v1/compare", build_verdict(outcome))
        activate_control(page, "button", "Compare")
        expect(page.locator(f"[data-reason-code={reason_code}] .reason")).to_be_visible()
        expect(page.locator(".reason")).not_to_contain_text(OPTION_PATTERN)


def test_delete_while_list_reloads_removes_speaker(page, verifier, alice):
    open_tab(page, "Compare")
    expect(page.locator("#speaker-list li")).to_have_count(1)
    wait_for_list = hold_next_request(page, "**/v1/speakers")
    open_tab(page, "Speakers")
    route = wait_for_list()
    stale_response = route.fetch()

    activate_control(page, "button", "Delete alice")
    expect(get_status(page)).to_have_text("Deleted alice.")
    route.fulfill(response=stale_response)

    expect(page.locator("#speakers-view")).to_have_attribute("aria-busy", "false")
    assert page.get_by_text("Nobody is enrolled yet.").is_visible()
    assert verifier.speakers.all() == []


def test_live_verification_decides_without_stop(page, microphone_path, alice):
    open_tab(page, "Live")
    get_name_input(page).fill("alice")
    microphone_path.write_bytes(encode_demo_wav("owner"))
    activate_control(page, "button", "Start")
    expect(page.locator(".prompt:visible")).to_have_text(DEMO_PROMPT)
    expect(page.locator(".verdict h3")).to_have_text("Accepted")
    expect(get_status(page)).to_contain_text("Still listening")
    check_layout(page, "live")
    activate_control(page, "button", "Stop")
    wait_until_idle(page)
    assert page.locator(".verdict h3").text_content() == "Accepted"

    microphone_path.write_bytes(encode_demo_wav("impostor"))
    activate_control(page, "button", "Start")
    expect(page.locator(".verdict h3")).to_have_text("Rejected")
    wait_until_idle(page)
    expect(page.locator("meter:visible")).to_have_js_property("value", 0)

    with page.expect_websocket() as socket_info:
        activate_control(page, "button", "Start")
    wait_until_recording(page)
    with socket_info.value.expect_event("close"):
        open_tab(page, "Speakers")


def test_live_accept_is_removed_by_revocation_or_lost_connection(page, base_url):
    sockets = []
    accept = build_verdict(VOICE_MATCH._asdict(), 9)
    revocation = accept | {"decision": "reject", "reason_code": "speaker_changed"}

    def accept_stream(socket):
        sockets.append(socket)
        socket.send(json.dumps({"event": "ready"}))
        socket.send(json.dumps({"event": "verdict", "final": False, "verdict": accept}))

    def start_accepted_stream():
        activate_control(live_page, "button", "Start")
        expect(live_page.locator(".verdict h3")).to_have_text("Accepted")
        return sockets[-1]

    # A WebSocket route can't be removed, so the shared page must not have one.
    with page.context.browser.new_context() as context:
        live_page = context.new_page()
        live_page.route_web_socket("**/v1/streams", accept_stream)
        stub_response(live_page, "**/challenges", {"id": "1", "prompt": DEMO_PROMPT})
        live_page.goto(f"{base_url}/#live", timeout=90_000)
        submit_key(live_page, ADMIN_KEY)
        get_name_input(live_page).fill("alice")

        start_accepted_stream().send(json.dumps({"event": "verdict", "final": True, "verdict": revocation}))
        expect(live_page.locator(".verdict.reject h3")).to_have_text("Speaker changed")
        start_accepted_stream().close()
        expect(get_status(live_page)).to_contain_text("connection to the service was lost")
        assert live_page.locator(".verdict").count() == 0


def test_timeline_shows_turns_of_each_speaker(page, alice, tmp_path):
    alice_samples = np.concatenate([read_demo_samples("owner"), read_demo_samples("replay")])
    other_samples = np.tile(read_demo_samples("impostor"), 2)
    soundfile.write(tmp_path / "call.wav", np.concatenate([alice_samples, other_samples]), 16000)
    change_fraction = len(alice_samples) / (len(alice_samples) + len(other_samples))
    open_tab(page, "Timeline")
    page.get_by_label("Recording", exact=True).set_input_files(tmp_path / "call.wav")
    page.get_by_label("Number of speakers").fill("2")
    activate_control(page, "button", "Show timeline")

    expect(page.locator(".tracks strong")).to_have_text(["alice", "Speaker 2"])
    track_box = page.locator(".turns").first.bounding_box()
    first_turn = page.get_by_role("button", name="Speaker 2").first
    start_fraction = (first_turn.bounding_box()["x"] - track_box["x"]) / track_box["width"]
    assert start_fraction == pytest.approx(change_fraction, abs=0.1)
    first_turn.click()
    expect(page.locator("audio")).not_to_have_js_property("readyState", 0)
    assert page.locator("audio").evaluate("audio => audio.currentTime") > len(alice_samples) / 16000 - 2
    check_layout(page, "timeline")


def execute_docs_example(page, path, demo_names, **required_fields):
    """Enter only the files and the required fields of a POST route in Swagger UI, and return the response."""
    section = page.locator(f'.opblock-post:has([data-path="{path}"])')
    section.locator(".opblock-summary-control").click()
    for name, value in required_fields.items():
        section.locator(f"[data-param-name={name}]:has(.required) input").fill(value)
    for index, demo_name in enumerate(demo_names):
        section.locator("input[type=file]").nth(index).set_input_files(
            DEMO_AUDIO_DIRECTORY / f"{demo_name}.opus"
        )
    page.wait_for_timeout(400)  # Swagger UI debounces its inputs by 350 ms
    with page.expect_response("**/v1/**") as response_info:
        section.locator(".execute").click()
    return response_info.value


def test_docs_examples_send_only_what_the_user_enters_and_succeed(page, base_url, verifier):
    """Swagger UI is slow, so this runs one route for each kind of upload. The next test covers the others."""
    page.set_viewport_size(DESKTOP_VIEWPORT)
    page.goto(f"{base_url}/docs")
    page.wait_for_function("typeof ui !== 'undefined' && ui.specSelectors.securityDefinitions()")
    page.evaluate("key => ui.preauthorizeApiKey('HTTPBearer', key)", ADMIN_KEY)
    speaker_url = f"{base_url}/v1/speakers/alice"

    response = execute_docs_example(page, "/v1/speakers/{name}/enrollments", ["enrol-1"], name="alice")
    assert (response.status, response.url) == (200, f"{speaker_url}/enrollments")
    assert verifier.speakers.show("alice").consent is None

    challenge_id = ChallengeVerifier(verifier).create_challenge("alice").id
    path = "/v1/speakers/{name}/verify"
    response = execute_docs_example(page, path, ["owner"], name="alice", challenge=challenge_id)
    assert (response.status, response.url) == (200, f"{speaker_url}/verify?challenge={challenge_id}")

    response = execute_docs_example(page, "/v1/compare", ["owner", "replay"])
    assert (response.status, response.url) == (200, f"{base_url}/v1/compare")


def test_openapi_schema_has_no_value_that_swagger_ui_prefills(base_url):
    paths = httpx.get(f"{base_url}/openapi.json", timeout=90, trust_env=False).json()["paths"]
    form_fields = set()
    prefilled_parameters = set()
    for operation in (operation for methods in paths.values() for operation in methods.values()):
        if "requestBody" in operation:
            form_fields.update(
                operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
            )
        for parameter in operation.get("parameters", []):
            if {"default", "example", "examples"} & {*parameter, *parameter["schema"]}:
                prefilled_parameters.add(parameter["name"])
    assert form_fields == {"audio"}
    assert prefilled_parameters == {"limit"}
