"""What version 1 stored, and storage that is damaged, full or refused."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.download

REPLACE = """async ([name, holding, value]) => {
    const done = (asked) => new Promise((wake) => (asked.onsuccess = () => wake(asked.result)));
    const database = await done(indexedDB.open("outrider"));
    const transaction = database.transaction(name, "readwrite");
    const store = transaction.objectStore(name);
    const [keys, values] = [await done(store.getAllKeys()), await done(store.getAll())];
    store.put(value, keys[values.findIndex((each) => JSON.stringify(each).includes(holding))]);
    await new Promise((wake) => (transaction.oncomplete = wake));
}"""
# A real quota cannot be set finely enough to fall between a short text and its trees.
REFUSE_STEPS = """() => {
    const put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = function (...given) {
        if (this.name === "steps") throw new DOMException("Full", "QuotaExceededError");
        return put.apply(this, given);
    };
}"""


def damage(chat, store, holding, value):
    """Put a value in place of the record that holds some text."""
    chat.page.evaluate(REPLACE, [store, holding, value])


def old_answer(content, reasoning=""):
    """As version 1 stored it, with the text that its parser had made of it."""
    guess = {"label": content, "parent": -1, "drafter": "lookup", "accepted": True, "percent": 90}
    pieces = [{"text": reasoning, "label": reasoning, "drafter": None}]
    pieces += [{"text": content, "label": content, "drafter": "lookup"}]
    step = {"seconds": None, "reasoning": reasoning, "content": content}
    step |= {"pieces": pieces, "checked": 1, "tree": [guess]}
    block = {"tag": "p", "at": 0, "children": [{"text": content.replace("*", ""), "at": 0}]}
    markdown = {"reasoning": {"blocks": [], "parsed": 0}}
    markdown["content"] = {"blocks": [block], "parsed": len(content)}
    return {"steps": [step], "markdown": markdown}


def old_turn(question, answer, **changes):
    turn = {"question": question, "answer": answer, "plain": None, "verdict": None}
    return turn | {"model": "us/old", "state": "done"} | changes


VERDICT = {"equal": True, "plainSpeed": 10, "speed": 20}
OLD_TURNS = [
    old_turn("Sum", old_answer("2*3*4", reasoning="Hm.")),
    old_turn("Race", old_answer("Same."), plain=old_answer("Same."), verdict=VERDICT),
    old_turn("Cut", old_answer("Half"), state="running"),
]
OLD_TEXTS = ["Hm.", "2*3*4", "Same.", "Same.", "Half"]


def version_1(value):
    return json.dumps({"version": 1, "value": value})


def upgrade(chat, **stored):
    """Open the page with these texts in local storage."""
    named = {f"outrider.{name}": text for name, text in stored.items()}
    chat.page.evaluate("named => { Object.assign(localStorage, named); }", named)
    chat.page.reload()


def old_conversation(chat):
    return chat.page.evaluate("localStorage['outrider.turns']")


def leave_room(chat, url, room):
    size = chat.page.evaluate("navigator.storage.estimate()")["usage"] + room
    session = chat.page.context.new_cdp_session(chat.page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": url, "quotaSize": size})


def switch_off(chat, storage):
    chat.page.add_init_script(
        f"Object.defineProperty(window, '{storage}', {{ get() {{ throw new Error('Denied'); }} }})"
    )


def test_the_conversation_of_version_1_moves_whole_and_only_once(chat, front, writes):
    writes(" done.")
    upgrade(chat, turns=version_1(OLD_TURNS), draft=version_1("Not sent"))
    chat.until(lambda: old_conversation(chat) is None)
    chat.page.reload()
    expect(chat.questions).to_have_text(["Sum", "Race", "Cut"])
    expect(chat.paragraphs).to_have_text(OLD_TEXTS)
    expect(chat.find(".verdict")).to_contain_text("2.00")
    expect(chat.find("#tree .accepted")).to_have_text("Half90%")
    expect(chat.message).to_have_value("Not sent")
    chat.button("Continue").click()
    expect(chat.byline).to_contain_text("old, continued by m")
    assert front.said == ["Sum", "2*3*4", "Race", "Same.", "Cut", "Half"]
    upgrade(chat, turns=version_1(OLD_TURNS))  # as a second tab finds it, which started as early
    chat.until(lambda: old_conversation(chat) is None)
    expect(chat.paragraphs.last).to_have_text("Half done.")
    expect(chat.titles).to_have_text(["Sum"])


def test_what_is_damaged_in_version_1_can_still_be_exported(chat):
    damaged, cut = {"question": "Lost?", "answer": None}, version_1(OLD_TURNS)[:-9]
    turns = version_1([OLD_TURNS[0], damaged, OLD_TURNS[2]])
    upgrade(chat, **{"turns": turns, "turns.unreadable": cut, "settings": version_1(None)})
    chat.until(lambda: old_conversation(chat) is None)
    chat.page.reload()
    expect(chat.questions).to_have_text(["Sum", "Cut"])
    expect(chat.alerts).to_contain_text("damaged")
    for title, kept in {"Sum": damaged, "An earlier conversation": cut}.items():
        assert json.loads(chat.export(title, "Export JSON")[1])["unreadable"] == [kept]


def test_version_1_stays_where_it_is_until_it_can_be_moved(chat):
    switch_off(chat, "indexedDB")
    upgrade(chat, turns=version_1(OLD_TURNS))
    expect(chat.alerts).to_contain_text("switched off")
    expect(chat.paragraphs).to_have_text(OLD_TEXTS)
    assert old_conversation(chat) == version_1(OLD_TURNS)


def test_damage_hides_only_what_it_has_hit(chat, writes):
    writes("One.", "Two.", "Six.", "Other.")
    for question in ("First", "Second", "Third"):
        chat.ask(question)
    first = chat.page.url
    chat.button("New chat").click()
    chat.ask("Sound")
    expect(chat.titles).to_have_count(2)
    newer = {"version": 3, "text": "From the future"}
    damage(chat, "headers", "First", None)
    damage(chat, "turns", "Second", newer)
    damage(chat, "steps", '"content":"x"', {"version": 2, "answer": [None]})
    chat.page.reload()
    expect(chat.titles).to_have_text(["Sound", "A damaged conversation"])
    expect(chat.paragraphs).to_have_text(["Other."])
    expect(chat.alerts).to_have_count(0)
    chat.page.goto(first)
    expect(chat.paragraphs).to_have_text(["One.", "Six."])
    expect(chat.alerts).to_contain_text("damaged or from a newer Outrider")
    exported = json.loads(chat.export("A damaged conversation", "Export JSON")[1])
    assert exported["unreadable"] == [newer]


def test_a_full_storage_is_told_and_catches_up_once_there_is_room(chat, front, writes):
    writes("One.", "Two.", "Three.")
    leave_room(chat, front.url, 0)
    chat.ask("First")
    expect(chat.alerts).to_contain_text("storage is full")
    chat.ask("Second")
    assert front.said == ["First", "One.", "Second"]
    leave_room(chat, front.url, 10**8)
    chat.ask("Third")
    expect(chat.alerts).to_have_count(0)
    chat.page.reload()
    expect(chat.paragraphs).to_have_text(["One.", "Two.", "Three."])


def test_a_storage_with_no_room_for_the_trees_keeps_the_text(chat, visit, writes):
    writes("<think>Hm.</think>One.", "Two.")
    chat.page.evaluate(REFUSE_STEPS)
    chat.ask("First")
    chat.ask("Second")
    expect(chat.alerts).to_contain_text("storage is full")
    other = visit(chat.page.url)
    expect(other.paragraphs).to_have_text(["Hm.", "One.", "Two."])
    expect(other.find("#step-summary")).to_contain_text("This tree was dropped")


def test_what_a_closing_page_could_not_save_is_stored_by_the_next(chat, visit, front, writes):
    writes("One.", "abcdefghij")
    chat.ask("First")
    expect(visit(chat.page.url).byline).to_contain_text("m")  # so that turn is stored
    chat.page.evaluate("() => { IDBObjectStore.prototype.put = () => {}; }")  # as if too slow
    front.steps_allowed = 4
    chat.send("Second")
    expect(chat.paragraphs).to_have_text(["One.", "abcd"])
    chat.page.reload()
    chat.until(lambda: "unsaved" not in chat.page.evaluate("Object.keys(localStorage).join()"))
    other = visit(chat.page.url)
    expect(other.paragraphs).to_have_text(["One.", "abcd"])
    expect(other.status).to_contain_text("The page was closed")
    expect(other.byline).to_contain_text("4 tokens")


def test_with_storage_refused_conversations_go_on_and_can_be_exported(chat, front, writes):
    writes("One.", "Other.", "Two.")
    switch_off(chat, "indexedDB")
    switch_off(chat, "localStorage")
    chat.page.reload()
    chat.ask("First")
    expect(chat.alerts.filter(has_text="export what you want")).to_contain_text("switched off")
    chat.button("New chat").click()
    chat.ask("Elsewhere")
    chat.open("First")
    expect(chat.paragraphs).to_have_text(["One."])
    chat.ask("Second")
    assert front.said == ["First", "One.", "Second"]
    assert "Two." in chat.export("First", "Export text")[1]


def test_a_newer_database_is_told_and_left_alone(chat, writes):
    writes("One.")
    chat.page.evaluate("new Promise(wake => indexedDB.open('outrider', 99).onsuccess = wake)")
    chat.ask("First")
    expect(chat.alerts).to_contain_text("A newer Outrider")
    expect(chat.paragraphs).to_have_text(["One."])
    assert chat.page.evaluate("indexedDB.databases()") == [{"name": "outrider", "version": 99}]
