import html
import json
import re
from contextlib import suppress

from ledger import Budget, Halted, Ledger, Limits
from ledger.queries.run.gauges import gauges_at
from ledger.queries.run.history import read_history
from tests.cli.console.site import PHONE
from tests.cli.operating import ago, refunder
from tests.cli.scenes import abandon, ask, crash, loop, one_store, play, rewrite, use
from tests.support.ledger_reader import events_of, findings, types_of

SMALL = Limits(max_cost="0.0006")


def spend(run):
    """Each call holds 300 micro-dollars and costs 200."""
    for number in range(5):
        with run.step():
            ask(run)
            use(run, arguments={"page": number})


def words(response, status=200):
    assert response.status_code == status, response.text
    text = re.sub(r"</?(b|bdi|a)\b[^>]*>", "", response.text)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def acts(response):
    return re.findall(r'<summary class="button">(.*?)<', response.text)


def test_a_halt_is_proved_with_its_arithmetic(book, site):
    said = words(site.client().get(f"/runs/{play(book, spend, SMALL)}"))
    assert "Halted: its limit on cost did not allow the next call" in said
    assert "$0.0004 used + $0.00 held + $0.0003 asked for = $0.0007 in all > $0.0006" in said
    assert "Replay confirms this" in said
    assert "Cost $0.0007 of $0.0006 $0.0004 used, $0.0003 asked for; refused" in said


@one_store
def test_gauges_follow_every_event_and_a_budget_is_as_the_run_saw_it(book):
    book.set_budget(Budget("hourly", max_cost=1, window="1h"))
    play(book)
    history = read_history(book._context.store, play(book, spend, SMALL))
    own, shared = {}, {}
    for version, event in history.entries:
        for each in gauges_at(history, version)["readings"]:
            if each.gauge.limit == "max_cost":
                levels = own if each.gauge.scope == "run" else shared
                levels.setdefault(event.type, []).append(each.total)
            assert each.refuses == (version == history.stop.version and each.total == 700)
    assert (own["model.dispatched"], own["model.completed"]) == ([300, 500], [200, 400])
    assert shared["step.finished"] == [400, 600]
    assert (shared["model.dispatched"], shared["tool.started"]) == ([500, 700], [400, 600])


@one_store
def test_an_unknown_cost_is_not_zero(book, site):
    said = words(site.client().get(f"/runs/{play(book, lambda run: ask(run, 'unheard-of'))}"))
    assert said.count("Cost unknown") == 3 and "Cost $0" not in said


@one_store
def test_a_loop_shows_what_was_repeated(book, site):
    said = words(site.client().get(f"/runs/{play(book, loop)}"))
    assert re.search(r'came 3 times, at events \d+, \d+, \d+ search returned.*?"refund"', said)


@one_store
def test_the_chat_shows_each_new_message_once(book, site):
    def send(run, **last):
        with run.model_call("house", {"messages": [last]}, max_output_tokens=1) as call:
            call.record("hi", None)

    def talk(run):
        send(run, role="user", content="FIRST\nof two lines")
        use(run, result="FOUND")
        send(run, role="tool", content="FOUND")
        use(run)
        send(run, role="user", content="SECOND")

    page = site.client().get(f"/runs/{play(book, talk)}").text
    assert re.findall("FIRST<br>|FOUND|SECOND", page) == ["FIRST<br>", "FOUND", "SECOND"]


@one_store
def test_a_damaged_run_is_never_green(book, db, site):
    forged, broken = play(book, spend, SMALL), play(book)
    rewrite(db, forged, b'"settled":400', b'"settled":450', rehash=True)
    rewrite(db, broken, b'"input":100', b'"input":101', rehash=False)
    for run_id in forged, broken:
        page = site.client().get(f"/runs/{run_id}?limit=max_steps&value=1")
        assert "Replay does NOT confirm" in words(page) and "Replay confirms" not in words(page)
        assert "verdict failed" in page.text and not re.search(r"(verdict|replay) good", page.text)
        assert 'class="status failed"' in page.text.partition("</h1>")[0]
    said = words(site.client().get(f"/runs/{forged}"))
    rewrite(db, halted := play(book, loop), b'"input":100', b'"input":101', rehash=False)
    assert acts(site.client().get(f"/runs/{halted}")) == []
    assert re.search(r"As recorded \$0.00045 used .* As replayed \$0.0004 used", said)


@one_store
def test_each_kind_of_run_says_how_it_stands_and_offers_what_applies(book, db, cli, clock, site):
    ago(clock, minutes=1)
    with book.run("chat", key="c") as idle:
        ask(idle)
    with suppress(Halted), book.run("chat", Limits(max_steps=1), key="d") as turn:
        spend(turn)
    erased, rejected = play(book, loop), refunder(book).run("r", "PRIVATE").run_id
    book.reject(rejected, by="lee", note="PRIVATE")
    cli("erase", erased, "--yes", "--by", "omar", "--reason", "asked")
    with Ledger(db, content=False) as silent:
        unkept = play(silent, use)
    live = ["Change a limit", "Cancel"]
    for run_id, expected, offered in [
        (play(book), "Completed in", []),
        (play(book, crash), "raised ZeroDivisionError", ["Review"]),
        (play(book, loop), "kept repeating", ["Review", "Reopen", "Change a limit"]),
        (idle.id, "Idle: nobody is in it", live),
        (turn.id, "Its last turn was halted: it reached its limit on steps", live),
        (refunder(book).run("r", "PRIVATE").run_id, "Waiting for a person", live),
        (rejected, "refund was rejected by lee", ["Review"]),
        (abandon(book, db), "send_email at event", live),
        (erased, "Its content was erased by omar", ["Review"]),
        (unkept, "Completed in", []),
    ]:
        page, seen = (site.client(role).get(f"/runs/{run_id}") for role in ("operator", "viewer"))
        assert expected in words(page) and expected in words(seen)
        assert (acts(page), acts(seen)) == (offered, [])
        assert not re.search("PRIVATE|hello|example.com|/content", seen.text)
    assert "(content not kept)" in words(site.client().get(f"/runs/{unkept}"))
    assert site.client().get("/runs/nothing").status_code == 404


@one_store
def test_a_sub_run_and_its_parent_link_to_each_other(book, site):
    children = []

    def delegate(run):
        children.append(play(book, spend, name="helper", parent=run))
        ask(run)

    parent = play(book, delegate, SMALL)
    above, below = (site.client().get(f"/runs/{each}") for each in (parent, *children))
    assert f'href="/runs/{children[0]}"' in above.text and "Together 2 $0.000400" in words(above)
    assert f'href="/runs/{parent}"' in below.text and "Reopen" not in acts(below)
    assert f"its ancestor {parent} is halted" in words(below)


@one_store
def test_an_import_is_shown_and_tried(book, cli, site, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "x" * 1000},
    ]
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Go"}, *turn * 4]))
    assert cli("import", "chat.json").code == 0
    page = site.client().get("/runs/last?limit=max_steps&value=2")
    assert "recorded, not enforced" in words(page) and "Looking." in words(page)
    assert "no further than step 2 of 4" in words(page) and acts(page) == []
    assert "x" * 1000 in words(site.client().get("/runs/last/content?item=2&part=result"))
    assert "It leaves out 4 imported calls of unknown time." in words(site.client().get("/"))


@one_store
def test_a_halted_turn_says_that_it_takes_no_review(book, site):
    page = site.client().get(f"/runs/{play(book, spend, Limits(max_steps=1), key='chat')}")
    assert "this halt takes no review" in words(page) and "Review" not in acts(page)


@one_store
def test_a_trial_agrees_with_the_command_and_a_mistake_keeps_the_page(book, cli, site):
    good, halted, client = play(book, spend), play(book, spend, SMALL), site.client("viewer")
    (row,) = cli("whatif", good, "--set", "max_cost=0.0006", "--json").json["runs"]
    assert (row["steps_run"], row["cost_saved_micros"]) == (3, 600)
    said = words(client.get(f"/runs/{good}?limit=max_cost&value=0.0006"))
    assert "no further than step 3 of 5" in said and "$0.0006. It had succeeded" in said
    assert "would not have come" in words(client.get(f"/runs/{halted}?limit=max_cost&value=1"))
    for value, advice in ("lots", "Cost: "), ("0", '"off" for no limit'), ("", "give a value"):
        assert advice in words(client.get(f"/runs/{good}?limit=max_cost&value={value}"), 400)


@one_store
def test_a_long_run_and_a_large_result_come_in_pages(book, db, site, monkeypatch):
    monkeypatch.setattr("cli.console.pages.run.ITEMS_PER_PAGE", 4)
    result = "".join(f"<i>{number}</i>\n" for number in range(6_000))
    run_id = play(book, lambda run: (spend(run), use(run, "read", result=result)))
    client, here = site.client(), f"/runs/{run_id}"
    assert "Step 5" not in words(client.get(here))
    last = client.get(here, params={"at": len(types_of(db, run_id))})
    assert "Page 4 of 4" in words(last) and len(last.text) < 20_000 and "<i>0" not in last.text
    link = html.unescape(re.search(r'href="([^"]*)">Read all', last.text)[1])
    pages = (client.get(f"{link}&page={page}").text for page in (1, 2))
    parts = (re.search(r"<pre[^>]*>(.*)\n</pre>", page, re.DOTALL)[1] for page in pages)
    assert html.unescape("".join(parts)) == result
    assert site.client("viewer").get(link).status_code == 403


def test_a_form_sent_twice_or_too_late_changes_nothing(book, db, site):
    run_id, client = play(book, spend, SMALL), site.client()

    def send(act, **form):
        return client.post(f"/runs/{run_id}/{act}", data={"limit": "max_cost", **form})

    mistake = send("reopen", amendments=0, value="lots", note="my reason")
    assert mistake.status_code == 400 and 'value="my reason"' in mistake.text
    assert send("reopen", amendments=0, value="0.0008").status_code == 303
    with suppress(Halted), book.resume(run_id) as run:
        spend(run)
    written = types_of(db, run_id)
    for act in "reopen", "amend":
        assert "reopened by dana" in words(send(act, amendments=0, value="9"), 409)
    assert "already ended as halted" in words(send("cancel"), 409)
    assert types_of(db, run_id) == written
    assert [send("amend", amendments=1, value="2").status_code for _ in "12"] == [303, 409]
    assert [send("reopen", amendments=2).status_code for _ in "12"] == [303, 409]
    assert [send("cancel").status_code for _ in "12"] == [303, 409]
    assert events_of(db, run_id)[-1].by == "dana" and findings(db) == []


@one_store
def test_in_a_browser_pick_an_event_try_a_limit_reopen_and_cancel(book, db, site, browser):
    run_id = play(book, spend, SMALL)
    with site.page(browser, viewport=PHONE) as page:
        page.goto(f"/runs/{run_id}")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_label("Limits at event 3", exact=True).click()
        assert "$0.0003 of $0.0006" in page.inner_text("#gauges")
        page.fill("#try [name=value]", "0.0004")
        page.get_by_role("button", name="Try it").click()
        page.get_by_text("no further than step 2 of 3").wait_for()
        assert "at=3" in page.url

        page.get_by_text("Reopen", exact=True).click()
        page.get_by_label("New value (optional)").fill("1")
        page.get_by_role("button", name="Reopen the run").click()
        page.get_by_text("Cancel", exact=True).click()
        assert "max_cost from $0.0006 to $1.00" in page.inner_text("#verdict")
        page.get_by_role("button", name="Cancel the run").click()
        page.get_by_text("Cancelled by dana.").wait_for()
    assert types_of(db, run_id)[-2:] == ["run.reopened", "run.finished"]


@one_store
def test_a_live_run_updates_itself_and_keeps_the_readers_place_and_typing(book, site, browser):
    with site.page(browser) as page:
        with book.run("agent") as run:
            page.clock.install()
            page.goto(f"/runs/{run.id}")
            page.get_by_text("Cancel", exact=True).focus()
            ask(run)
            page.clock.run_for(5_000)
            page.locator(".run-head").get_by_text("$0.0002").wait_for()
            page.keyboard.press("Enter")
            page.locator("details[open] [name=note]").fill("half a sent")
            page.locator("h1").click()
        page.clock.run_for(5_000)
        page.wait_for_selector("#run.paused")
        assert page.input_value("details[open] [name=note]") == "half a sent"
    assert "data-refresh-seconds" not in site.client().get(f"/runs/{run.id}").text
