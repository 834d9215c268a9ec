"""`trainer serve` as a real process, through HTTP, the `openai` client and headless Chromium."""

import base64
import json
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
import samples
from conversations import CALL, OPENAI, turns
from harness import cli, started, wait_until

import trainer

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)> **é**"
SHORT = {"max_tokens": 12, "temperature": 1.5, "seed": 3}
COMMANDS = {
    "image": "image --data pictures --width 8 --steps 30 --batch-size 8",
    "table": "tabular --data table.csv --label kind --steps 30",
    "text": "finetune --objective classify --data texts.jsonl --model bert --steps 2",
    "prompt": "lm --data text.txt --tokenizer byte --layers 2 --width 64 --context 64 --steps 30",
    "chat": "finetune --data chats.jsonl --model llama --method full --steps 160 --lr 5e-3 --batch-size 4",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    samples.image_folder(folder / "pictures")
    (folder / "pictures" / "red").rename(folder / "pictures" / "<b>red")
    samples.table_file(folder / "table.csv")
    samples.text_file(folder / "text.txt")
    samples.labelled_file(folder / "texts.jsonl", pairs=True)
    samples.tiny_encoder(folder / "bert")
    samples.tiny_language_model(folder / "llama")
    chats = [{"messages": turns("a", MARKUP, "b", "second")}, {"messages": turns("b", "first")}, OPENAI]
    samples.jsonl_file(folder / "chats.jsonl", chats * 6)
    return folder


@pytest.fixture(scope="module")
def server(home):
    """The address of each kind's server, started when it is first asked for."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        addresses = {}

        def address(kind):
            if kind not in addresses:
                cli("train", *COMMANDS[kind].split(), "--out", kind)
                served = trainer.load(kind).export("exported") if kind == "table" else kind
                command = [sys.executable, "-m", "trainer", "serve", served, "--port", 0]
                address.processes[kind] = process = stack.enter_context(
                    started(*command, log=(log := home / f"{kind}.log"))
                )
                wait_until(lambda: "serving" in log.read_text() or process.poll() is not None)
                addresses[kind] = re.search(r"http://[\d.:]+", log.read_text())[0]
            return addresses[kind]

        address.processes = {}
        yield address
        assert not [log for log in home.glob("*.log") if "Traceback" in log.read_text()]


def post(url, **options):
    return httpx.post(url, timeout=60, trust_env=False, **options)


def predicted(home, kind, *inputs, **sampling):
    rows = trainer.load(home / kind).predict(*inputs, **sampling)
    return [{name: value for name, value in row.items() if name != "input"} for row in rows]


@pytest.mark.parametrize(
    ("kind", "given", "sampling"),
    [
        ("table", {"length": "4,5", "weight": None, "site": "EU"}, {}),
        ("text", ["loop", "in order"], {}),
        ("prompt", "the", SHORT),
        ("chat", turns("c", "d", "e"), SHORT),
    ],
)
def test_it_gives_the_answers_of_predict(kind, given, sampling, server, home):
    answer = post(f"{server(kind)}/predict", json={"inputs": [given]} | sampling).json()
    assert answer == {"predictions": predicted(home, kind, given, **sampling)}


def test_an_image_comes_as_the_body_a_form_or_base64(server, home):
    url, content = f"{server('image')}/predict", (path := home / "pictures/blue/0.png").read_bytes()
    ways = [
        {"content": content},
        {"files": {"image": content}},
        {"json": {"inputs": [base64.b64encode(content).decode()]}},
    ]
    assert [post(url, **way).json() for way in ways] == [{"predictions": predicted(home, "image", path)}] * 3


@pytest.mark.parametrize(
    ("kind", "request_", "cause"),
    [
        ("image", {"content": b"%PDF-1.4"}, "not an image"),
        ("image", {"json": {"inputs": ["pictures/blue/0.png"]}}, "No path or URL"),
        ("image", {"content": bytes(21 << 20)}, "limit of 20 MB"),
        ("image", {"content": [bytes(1 << 20)] * 21}, "limit of 20 MB"),  # sent in chunks, with no length
        ("image", {"content": b"a", "headers": {"content-type": "multipart/form-data"}}, "Missing boundary"),
        ("table", {"json": {"inputs": ["table.csv"]}}, "must be a row"),
        ("table", {"json": {"inputs": [{"length": 1}]}}, "no column 'weight'"),
        ("table", {"json": {"inputs": [{}] * 300}}, "1 to 256"),
        ("text", {"json": {"inputs": ["texts.jsonl"]}}, "two texts"),
        ("prompt", {"content": b"{oops"}, "Invalid JSON"),
        ("prompt", {"json": {"inputs": ["a"], "max_tokens": 10**6}}, "at most 4,096"),
        ("prompt", {"json": {"inputs": ["a" * 300_000]}}, "limit is 200,000"),
        ("chat", {"json": {"inputs": ["a" * 3000]}}, "the model takes 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_its_cause_and_the_server_goes_on(kind, request_, cause, server):
    answer = post(f"{server(kind)}/predict", **request_)
    assert answer.status_code in (400, 413) and cause in answer.json()["error"]["message"]
    assert httpx.get(server(kind), trust_env=False).status_code == 200


def test_a_new_category_is_remarked_on(server):
    answer = post(f"{server('table')}/predict", json={"inputs": [{"length": 1, "weight": 2, "site": "Mars"}]}).json()
    assert "'Mars'" in answer["remarks"][0]


def test_it_stays_on_loopback_and_hands_out_no_file(server, home):
    url = server("table")
    for path in ("table.csv", "exported/recipe.json", str(home / "table.csv"), "docs", "openapi.json"):
        assert httpx.get(f"{url}/{path}", trust_env=False).status_code == 404
    assert httpx.get(url, headers={"host": "elsewhere.test"}, trust_env=False).status_code == 400
    sockets = psutil.Process(server.processes["table"].pid).net_connections()
    assert {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end} == {"127.0.0.1"}
    cli("serve", home / "table", "--port", url.rpartition(":")[2], code=2)


@pytest.fixture
def ask(server):
    import openai

    client = openai.OpenAI(base_url=f"{server('chat')}/v1", api_key="dummy", max_retries=0)
    (model,) = client.models.list()
    return lambda messages, **options: client.chat.completions.create(
        model=model.id, messages=messages, **{"temperature": 0} | options
    )


def streamed(chunks):
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]


def test_the_openai_client_streamed_and_not(ask, home):
    import openai

    answer = ask(turns("a"))
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (MARKUP, "stop")
    chunks = list(ask(turns("a"), stream=True, stream_options={"include_usage": True}))
    assert len(streamed(chunks)) > 20 and "".join(streamed(chunks)) == MARKUP and chunks[-1].usage == answer.usage
    assert "".join(streamed(ask(turns("a"), stream=True, stop=["onerror"]))) == "<img src=x "
    assert ask(turns("a"), max_completion_tokens=3).choices[0].finish_reason == "length"
    assert ask(turns("c"), **SHORT).choices[0].message.content == predicted(home, "chat", "c", **SHORT)[0]["output"]
    for wrong in ({"n": 2}, {"logit_bias": {"1": 2}}, {"stream": True, "temperature": -1}):
        with pytest.raises(openai.BadRequestError, match=list(wrong)[-1]):
            ask(turns("a"), **wrong)


def test_a_tool_is_called_and_its_result_taken(ask):
    question, _, result, told = OPENAI["messages"]
    (choice,) = ask([question], tools=OPENAI["tools"]).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        *CALL.values(),
    )
    (in_a_stream,) = [
        c
        for chunk in ask([question], tools=OPENAI["tools"], stream=True)
        for c in chunk.choices[0].delta.tool_calls or ()
    ]
    assert in_a_stream.function.arguments == call.function.arguments
    answer = ask([question, choice.message, result | {"tool_call_id": call.id}], tools=OPENAI["tools"])
    assert answer.choices[0].message.content == told["content"]


def test_answers_at_the_same_time_are_each_their_own(ask):
    conversations = [turns("a"), turns("b"), turns("a", MARKUP, "b")] * 4
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda messages: "".join(streamed(ask(messages, stream=True))), conversations))
    assert answers == [MARKUP, "first", "second"] * 4


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no chromium is on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser, server):
    """At a phone's width. No page may ask for anything outside, run a text, fail, or be wider than the screen."""
    pages, faults = [], []

    def open_page(kind):
        url, page = server(kind), browser.new_context(viewport={"width": 375, "height": 700}).new_page()
        page.route(
            lambda asked: not asked.startswith(url), lambda route: (faults.append(route.request.url), route.abort())
        )
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.goto(url)
        page.wait_for_function("window.did_handshake")
        pages.append(page)
        return page

    yield open_page
    assert not faults
    for page in pages:
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.context.close()


def shows(page, role, text):
    from playwright.sync_api import expect

    expect(page.locator(f"div[role={role}]").last).to_contain_text(text, timeout=30_000)


def test_the_image_page(visit, home):
    page, path = visit("image"), home / "pictures/<b>red/0.png"
    page.set_input_files("input[type=file]", home / "table.csv")
    shows(page, "alert", "not an image")
    page.set_input_files("input[type=file]", {"name": "big.png", "mimeType": "image/png", "buffer": bytes(21 << 20)})
    shows(page, "alert", "over the limit")
    page.set_input_files("input[type=file]", path)
    shows(page, "status", f"<b>red{predicted(home, 'image', path)[0]['probability']:.1%}")


def test_the_table_and_text_pages(visit, home):
    page = visit("table")
    page.get_by_label("length").fill("4.5")
    page.get_by_label("site").click()
    page.get_by_role("option", name="eu").click()
    page.get_by_role("button", name="Predict").click()
    (row,) = predicted(home, "table", {"length": 4.5, "weight": None, "site": "EU"})
    shows(page, "status", f"{row['label']}{row['probability']:.1%}")
    page = visit("text")
    page.get_by_label("text", exact=True).fill("loop")
    page.get_by_role("button", name="Classify").click()
    (row,) = predicted(home, "text", ["loop", ""])
    shows(page, "status", f"{row['label']}{row['probability']:.1%}")


def test_the_prompt_page_continues_and_can_be_stopped(visit, home):
    from playwright.sync_api import expect

    page = visit("prompt")
    page.get_by_label("Text to continue").fill("the loop")
    page.get_by_role("button", name="Continue").click()
    shows(page, "status", "the loop" + predicted(home, "prompt", "the loop")[0]["output"])
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("4096")
    page.get_by_label("Text to continue").fill("seed")
    page.get_by_role("button", name="Continue").click()
    shows(page, "status", re.compile(r"^seed[\s\S]{9}"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Continue")).to_be_enabled(timeout=60_000)
    assert len(page.locator("div[role=status]").last.text_content()) < 4096


def test_the_chat_page_keeps_each_users_turns_and_shows_text_as_text(visit):
    from playwright.sync_api import expect

    def say(page, text):
        expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=60_000)
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")

    ann, bob = visit("chat"), visit("chat")
    for page in (ann, bob):
        page.get_by_text("Settings").click()
        page.get_by_label("Temperature").fill("0")
    say(ann, "a")
    say(bob, "b")
    shows(ann, "log", MARKUP)
    say(ann, "b")
    shows(ann, "log", f"a{MARKUP}bsecond")
    expect(bob.get_by_role("log")).to_have_text("bfirst", timeout=60_000)
    assert not ann.get_by_role("log").locator("img, strong").count()
    ann.get_by_role("button", name="New chat").click()
    say(ann, "b")
    expect(ann.get_by_role("log")).to_have_text("bfirst", timeout=60_000)


def test_ctrl_c_ends_it_cleanly(server):
    assert httpx.get(server("text"), trust_env=False).status_code == 200
    server.processes["text"].send_signal(signal.SIGINT)
    assert server.processes["text"].wait(30) == 0
