import asyncio
import hashlib

import pytest

from tokenloom.errors import ResourceExhaustedError, StartupError, UnauthenticatedError
from tokenloom.serving import watched
from tokenloom_router.fleet.admission import Admission
from tokenloom_router.keys import ApiKeys, Tenant
from tokenloom_router.pipeline.key_limits import KeyLimits


def keys_of(folder, content):
    (folder / "keys").write_bytes(content.encode() if isinstance(content, str) else content)
    return ApiKeys(str(folder / "keys"))


def test_a_key_file_may_be_utf_16_as_powershell_writes_it(tmp_path):
    assert keys_of(tmp_path, "one name=a\r\n".encode("utf-16")).tenant_of("one").name == "a"


def test_a_key_file_may_have_comments_hashes_settings_and_the_habits_of_windows(tmp_path):
    hashed = hashlib.sha256(b"three").hexdigest().upper()
    keys = keys_of(
        tmp_path,
        f"\ufeff# keys\r\n\r\n one== \r\ntwo\tname=a weight=3 # old\r\n"
        f"sha256:{hashed} name=a weight=3\r\nfour min_priority=-5",
    )
    assert keys.tenant_of("two") == keys.tenant_of("three") == Tenant("a", weight=3)
    assert keys.tenant_of("four").min_priority == -5
    assert "one" not in keys.tenant_of("one==").name != keys.tenant_of("four").name
    for wrong in ("", "one", "TWO", f"sha256:{hashed}", hashed.lower(), "é"):
        with pytest.raises(UnauthenticatedError):
            keys.tenant_of(wrong)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# none\n", "lists no API key"),
        ('ok\n"secret"', "line 2: a line starts with a key"),
        ("secret,other", "line 1: a line starts with a key"),
        ("sha256:secret", "line 1: a line starts with a key"),
        ("alice secret", "line 1: word 2 must be name=NAME"),
        ("secret weight=0", "weight: expected a whole number from 1"),
        ("secret name=a\nsecret name=b", "line 2: an earlier line has the same key"),
        ("secret name=a\nother name=a weight=2", "line 2: an earlier line has the same name"),
        ("secrét".encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_bad_key_file_is_refused_by_line_without_showing_a_key(tmp_path, content, message):
    with pytest.raises(StartupError, match=message) as caught:
        keys_of(tmp_path, content)
    assert "secret" not in str(caught.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    ("edited", "left"),
    [
        (b"kept weight=2\ntypo wieght=5\nnew", {"kept": 2, "typo": 3, "new": 1}),
        (b'"typo"\nkept', {"kept": 1}),
        (b"kept # caf\xe9", {"kept": 1}),
        (b"kept name=a\ntypo name=a weight=9\nnew name=a weight=9", {"kept": 1, "typo": 3}),
        (None, {}),
    ],
)
def test_a_faulty_edit_still_revokes_and_changes_all_that_it_clearly_says(tmp_path, monkeypatch, edited, left):
    monkeypatch.setattr(watched, "_POLL_SECONDS", 0.001)
    keys = keys_of(tmp_path, "revoked\nkept\ntypo weight=3")
    (tmp_path / "keys").write_bytes(edited) if edited else (tmp_path / "keys").unlink()

    async def reread():
        following = asyncio.create_task(keys.file.follow())
        while not (keys.file.failing or following.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    asyncio.run(reread())
    assert {key: found.weight for key in ("revoked", "kept", "typo", "new") if (found := keys.find(key))} == left


def test_a_key_is_refused_past_its_concurrent_choices_and_others_are_not():
    limits, small = KeyLimits(), Tenant("small", max_choices=4)
    with limits.admit(small, 3), limits.admit(Tenant("other"), 100), limits.admit(small, 1):
        with pytest.raises(ResourceExhaustedError, match="4 of its 4 choices") as caught, limits.admit(small, 1):
            pass
        assert caught.value.retry_after
    with limits.admit(small, 4):
        pass
    with pytest.raises(ResourceExhaustedError, match="n is 5") as caught, limits.admit(small, 5):
        pass
    assert caught.value.retry_after is None


def test_a_key_saves_up_a_minute_of_tokens_and_is_told_when_it_has_paid_off_what_it_overdrew():
    now, tenant = [1000.0], Tenant("a", tokens_per_minute=600)
    limits = KeyLimits(lambda: now[0])
    for _ in range(2):
        limits.spend(tenant, 599)
        limits.check_tokens(tenant)
        limits.spend(tenant, 301)
        with pytest.raises(ResourceExhaustedError, match="600 tokens per minute") as caught:
            limits.check_tokens(tenant)
        assert caught.value.retry_after == pytest.approx(30, abs=0.11)  # 300 tokens at 10 a second
        now[0] += caught.value.retry_after
        limits.check_tokens(tenant)
        now[0] += 3600


def fill(admission, held, **who):
    """How many single choices get in."""
    before = len(held)
    while True:
        try:
            (ticket := admission.admit(1, **who)).__enter__()
        except ResourceExhaustedError:
            return len(held) - before
        held.append(ticket)


def test_a_full_queue_still_takes_other_models_more_urgent_requests_and_other_keys_but_never_past_twice_its_size():
    admission, held, flood = Admission(lambda _: 2, max_queue=10), [], Tenant("flood")
    assert fill(admission, held, tenant=flood, priority=5) == 12
    assert fill(admission, held, tenant=flood, priority=4) == 6
    assert fill(admission, held, tenant=flood, priority=3) == 0
    assert fill(admission, held, tenant=Tenant("light"), priority=5) == 6
    assert fill(admission, held, tenant=Tenant("late", weight=100), priority=-9) == 0
    assert fill(admission, held, tenant=flood, model="other") == 12
    for ticket in held:
        ticket.__exit__(None, None, None)
    assert fill(admission, [], tenant=flood) == 12
