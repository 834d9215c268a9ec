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
    "houses": "tabular --data houses.csv --label price --steps 60",
    "slow": "finetune --data chats.jsonl --model llama --steps 1",
    "text": "finetune --objective classify --data texts.jsonl --model bert --steps 2",
    "prompt": "lm --data text.txt --tokenizer byte --layers 2 --width 64 --context 64 --steps 30",
    "chat": "finetune --data chats.jsonl --model llama --method full --steps 160 --lr 5e-3 --batch-size 4",
}

AREA = "The living area of the house, as the land register has it, in square "
HOUSE_COLUMNS = ["sold", f"{AREA}metres", f"{AREA}feet", "country", "owner", *"edcb", "price"]
# Stands for a large model: each layer takes a millisecond for each token.
SLOW_READER = """
import sys, time, torch, trainer.cli.commands
torch.nn.modules.module.register_module_forward_pre_hook(
    lambda module, args: time.sleep(args[0].shape[1] / 1000) if type(module) is torch.nn.Linear else None)
trainer.cli.commands.command_line()
"""


def house(n):
    country, owner = ("U.S.", "Zoë")[n % 2], "the bank" if n % 3 else f"Customer {n % 90}"
    numbers = [str(n * k % 11 + 0.5) for k in range(1, 7)]
    return [
        f"2021-03-{n % 28 + 1:02} {n % 24}:30",
        *numbers[:2],
        country,
        owner,
        *numbers[2:],
        str(2_000_000 + n % 2 * 10**6 + n),
    ]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    samples.image_folder(folder / "pictures")
    (folder / "pictures" / "red").rename(folder / "pictures" / "<b>red")
    samples.table_file(folder / "table.csv")
    samples.table_file(folder / "houses.csv", [HOUSE_COLUMNS, *map(house, range(120))])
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
                served = {"image": ["image/model"], "prompt": [kind, "--checkpoint", 30]}.get(kind, [served])
                program = ["-c", SLOW_READER] if kind == "slow" else ["-m", "trainer"]
                command = [sys.executable, *program, "serve", *served, "--port", 0]
                address.processes[kind] = process = stack.enter_context(
                    started(*command, log=(log := home / f"{kind}.log"))
                )
                wait_until(lambda: "serving" in log.read_text() or process.poll() is not None)
                addresses[kind] = re.search(r"http://[\d.:]+", log.read_text())[0]
            return addresses[kind]

        address.processes = {}
        yield address
        assert not [log for log in home.glob("*.log") if re.search("Traceback|Warning", log.read_text())]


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
        ("prompt", {"json": {"inputs": ["a"], "top_k": 0}}, "top_k must be"),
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
    for path in ("table.csv", "exported/recipe.json", str(home / "table.csv"), "docs", "v1/embeddings"):
        answer = httpx.get(f"{url}/{path}", trust_env=False)
        assert answer.status_code == 404 and "POST /predict" in answer.json()["error"]["message"]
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
    harmless = {"service_tier": "auto", "top_logprobs": None, "logit_bias": {}, "modalities": ["text"], "user": "a"}
    assert ask(turns("a"), **harmless, reasoning_effort=None, prompt_cache_key="a").choices == answer.choices
    for wrong in ({"top_logprobs": 2}, {"n": 2}, {"logit_bias": {"1": 2}}, {"stream": True, "temperature": -1}):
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

    def open_page(kind, width=375):
        url, page = server(kind), browser.new_context(viewport={"width": width, "height": 700}).new_page()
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
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.context.close()


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


def part(page, role):
    return page.locator(f"div[role={role}]").last


def shows(page, role, text):
    expect(part(page, role)).to_contain_text(text)


def test_the_image_page_names_each_file_and_takes_several(visit, home):
    page, paths = visit("image"), [home / "pictures/<b>red/0.png", home / "pictures/blue/1.png"]
    with page.expect_file_chooser() as chooser:
        page.locator(".q-uploader__list").click()
    chooser.value.set_files(paths)
    for path in paths:
        shows(page, "status", f"{path.name}{path.parent.name}{predicted(home, 'image', path)[0]['probability']:.1%}")
    page.set_input_files("input[type=file]", home / "table.csv")
    shows(page, "alert", "table.csv: it is not an image")
    expect(part(page, "status")).to_be_empty()
    page.set_input_files("input[type=file]", {"name": "big.png", "mimeType": "image/png", "buffer": bytes(21 << 20)})
    shows(page, "alert", "big.png: over the limit")
    page.reload()
    page.wait_for_function("window.did_handshake")
    with page.expect_file_chooser():
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")


@pytest.mark.parametrize(("kind", "title"), [("image", "image, step 30"), ("prompt", "prompt, checkpoint of step 30")])
def test_a_page_names_the_run_and_the_step(kind, title, visit):
    assert (page := visit(kind)).title() == title == page.get_by_role("heading").text_content()


def test_buttons_have_enough_contrast(visit):
    button = visit("prompt").get_by_role("button", name="Continue")
    expect(button).to_have_css("color", "rgb(255, 255, 255)")
    channels = [int(n) / 255 for n in re.findall(r"\d+", button.evaluate("b => getComputedStyle(b).backgroundColor"))]
    light = sum(w * ((c + 0.055) / 1.055) ** 2.4 for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))
    assert 1.05 / (light + 0.05) >= 4.5


@pytest.mark.parametrize("width", [375, 1200])
def test_a_table_is_filled_in_by_keyboard_and_its_answer_is_never_stale(width, visit, home):
    page, typed = visit("houses", width), ["2021-03-09", "3.5", "", "u.s.", "the bank", "1", "2", "3", "4"]
    assert page.locator("label > div").all_text_contents() == HOUSE_COLUMNS[:-1]
    assert all(label.evaluate("e => e.scrollWidth <= e.clientWidth") for label in page.locator("label > div").all())
    assert page.locator("option").evaluate_all("all => all.map(o => o.value)") == ["U.S.", "Zoë", "the bank"]
    for text in typed:
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    page.keyboard.press("Enter")
    (row,) = predicted(home, "houses", dict(zip(HOUSE_COLUMNS, typed, strict=False)))
    expect(part(page, "status")).to_have_text(f"price: {round(row['value'], -1):,.0f}")
    expect(part(page, "status")).to_be_in_viewport()
    page.get_by_label("country").fill("Mars")
    expect(part(page, "status")).to_be_empty()
    page.get_by_label("sold").fill("some day")
    page.keyboard.press("Enter")
    shows(page, "status", re.compile("not dates.*'some day'.*not in training.*'Mars'"))
    page.get_by_label("e", exact=True).fill("many")
    page.keyboard.press("Enter")
    shows(page, "alert", re.compile("^'many' stands in 'e'[^-]*$"))
    expect(part(page, "alert")).to_be_in_viewport()


def test_the_text_page_says_when_it_cuts(visit, home):
    page = visit("text")
    page.get_by_label("text", exact=True).fill(text := "loop " * 40)
    page.get_by_role("button", name="Classify").click()
    (row,) = predicted(home, "text", [text, ""])
    shows(page, "status", re.compile(f"{row['label']}{row['probability']:.1%}.*cut to 24 tokens"))


def test_the_prompt_page_continues_and_can_be_stopped(visit, home):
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
    assert len(part(page, "status").text_content()) < 4096
    page.get_by_label("Most tokens").fill("")
    page.get_by_label("Seed").fill("1e30")
    page.get_by_role("button", name="Continue").click()
    shows(page, "alert", re.compile("^Seed must"))
    expect(part(page, "status")).to_be_empty()


def test_the_chat_page_keeps_each_users_turns_and_shows_text_as_text(visit):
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


def chat(visit, kind="chat", most="256", width=375):
    page = visit(kind, width)
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill(most)
    page.get_by_label("Message").focus()
    return page, page.get_by_label("Message")


@pytest.mark.parametrize(
    ("width", "length", "cause"), [(375, 40_000, "Shorten it"), (1200, 1_100_000, "limit is 200,000")]
)
def test_a_long_paste_is_refused_in_view_and_stays(width, length, cause, visit):
    page, field = chat(visit, width=width)
    page.keyboard.type("see: ")
    field.evaluate("(box, text) => box.value += text", text := "four\n" * (length // 5))
    page.keyboard.press("Enter")
    shows(page, "alert", cause)
    expect(part(page, "alert")).to_be_in_viewport()
    expect(field).to_have_value(f"see: {text}")
    assert field.bounding_box()["height"] < 200 and not page.get_by_role("log").text_content()


def test_typing_on_keeps_the_draft_and_an_input_methods_enter_sends_nothing(visit):
    page, field = chat(visit)
    page.keyboard.type("b\nand then")
    expect(page.get_by_role("log")).to_have_text("bfirst")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    field.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    field.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    page.keyboard.press("Shift+Enter")
    assert field.input_value() == "and then\n"


def test_a_reply_that_is_cut_off_is_marked_and_a_full_chat_suggests_a_new_one(visit):
    page, field = chat(visit, most="1")
    field.fill("a" * 1200)
    page.keyboard.press("Enter")
    shows(page, "log", "Cut off at the limit of 1 token")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    field.fill("b" * 1200)
    page.keyboard.press("Enter")
    shows(page, "alert", "Start a new chat")
    expect(field).to_have_value("b" * 1200)


def test_stop_ends_the_reading_of_a_prompt_and_another_tab_says_that_it_waits(visit):
    (reader, field), (other, _) = chat(visit, "slow"), chat(visit, "slow", most="1")
    field.fill("a" * 1900)  # 2 layers of 21 products: 80 seconds
    reader.keyboard.press("Enter")
    shows(reader, "log", "Reading")
    other.keyboard.type("b\n")
    shows(other, "log", "bWaiting")
    reader.get_by_role("button", name="Stop").click()
    shows(reader, "log", "Stopped")
    shows(other, "log", "Cut off")  # within a minute, so the first prompt was not read to its end


def test_ctrl_c_ends_it_cleanly(server):
    assert httpx.get(server("text"), trust_env=False).status_code == 200
    server.processes["text"].send_signal(signal.SIGINT)
    assert server.processes["text"].wait(30) == 0
