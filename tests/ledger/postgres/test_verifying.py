import subprocess
from pathlib import Path

import pytest

import auditable_sdk as audit
from auditable_ledger.audit.verify import verify
from auditable_ledger.errors import VerificationError
from support import client, echo, outside_verifier, postgres, verified
from support.commands import run, run_json
from support.postgres import execute
from support.turns import host, pay, refusal

NOTHING = "create function nothing() returns trigger language plpgsql as 'begin return null; end'"
MEDDLING = {
    "update actions set key_digest = null": "table actions",
    "update tree set hash = '\\x00'; insert into tree values (9, 9, '')": "table tree",
    "insert into payloads values (9999, '', '{}', null, null, null)": "has a payload",
    "update ledger_state set version = 2": "version in ledger_state",
    "drop table reviews": "table reviews",
    "alter table runs add extra text": "table runs",
    "alter table actions alter rejected set default 1": "table actions",
    "alter table client_ids drop constraint client_ids_pkey": "table client_ids",
    "alter table runs set unlogged": "table runs",
    "drop view steps; create view steps as select * from step_rows": "view steps",
    "alter view steps rename status to state": "view steps",
    "drop index keys; create index keys on actions (key_digest) where key_digest > 'a'": "index keys",
    "drop index held; create index held on actions (cost)": "index held",
    "create unique index once on payloads (salt)": "index once",
    "alter table records add constraint picky check (kind <> 'erasure')": "constraint picky",
    f"{NOTHING}; create trigger forget before insert on actions for each row execute function nothing()": "trigger",
    "create rule forget as on update to actions do instead nothing": "rule forget",
    "create policy hide on step_rows using (name <> 'pay')": "policy hide",
    "alter table quarantines enable row level security": "row security",
    "create table more () inherits (reviews)": "inheritance",
    "create or replace function json_untyped(jsonb) returns json_term immutable return 'x'": "function json_extract",
    "alter function json_steps(text) set work_mem = '1MB'": "function json_extract",
    "create function lower(name) returns text return 'x'": "function lower",
    "create operator = (leftarg = text, rightarg = text, function = textne)": "=(text,text)",
}


def test_meddling_of_every_kind_fails_and_recover_repairs_it(store):
    with host("a", store):
        pay("early"), audit.flush()
        execute(store, "create view mine as table edges; create index also_mine on actions (cost)")
        for statement, words in MEDDLING.items():
            execute(store, statement)
            assert words in str(pytest.raises(VerificationError, verify, client().directory).value), statement
            assert "none of them lost" in run("ledger", "recover"), statement
        assert verified().gaps == [] and not pay("early") and execute(store, "table mine") == []
        execute(store, "alter table payloads alter args set default '1'")
        assert "table payloads" in run("verify", exit=1) and "cannot be repaired" in run("ledger", "recover", exit=1)


def test_a_view_cannot_show_the_auditor_one_thing_and_others_another(store):
    with host("a", store):
        pay("early")
        ((query,),) = execute(store, "select pg_get_viewdef('steps')")
        execute(store, "create function fine() returns boolean immutable return current_user = 'ledger'")
        execute(store, f"create or replace view steps as {query.rstrip(';')} where fine()")
        assert "view steps" in run("verify", exit=1)


def test_a_read_only_role_verifies_bundles_and_backs_up_and_a_dump_verifies(store, postgres_server):
    with host("a", store):
        with audit.run("one"):
            pay("early")
        key, root = run("key").strip(), verified().root
    ((name,),) = execute(store, "select current_schema()")
    admin = postgres_server.superuser_url
    execute(
        admin,
        f"create user auditor_{name} password 'x'; alter user auditor_{name} set default_transaction_read_only = on",
    )
    execute(store, f"grant usage on schema {name} to auditor_{name}")
    execute(store, f"grant select on all tables in schema {name} to auditor_{name}")
    execute(store, f"revoke all on ledger_secret from auditor_{name}")
    with host("auditor", store.replace(f"ledger:{postgres.PASSWORD}", f"auditor_{name}:x")):
        assert run_json("verify", "--key", key)["root"] == run_json("verify", "--chain")["root"] == root
        run("checkpoint"), run("bundle", "one", "-o", "one.json"), run("ledger", "backup", "copy")
    assert not Path("auditor").exists() and not Path("copy/digest.key").exists()
    programs = postgres.programs()
    dump = subprocess.run([programs / "pg_dump", "-n", name, admin], check=True, capture_output=True).stdout
    execute(store, f"drop schema {name} cascade")
    with host("a", store):
        assert "holds no ledger" in run("verify", exit=1)
        subprocess.run([programs / "psql", "-v", "ON_ERROR_STOP=1", admin], input=dump, check=True, capture_output=True)
        assert run_json("verify")["root"] == root and not pay("early")


def test_an_auditor_is_told_who_could_sign(store):
    with host("a", store), audit.run("one"):
        echo(1)
        first = run("key").strip()
    with host("b", store):
        echo(2), audit.flush()
        rotated = run("key", "--rotate").strip()
        assert run("key").strip() == first != rotated
        assert "Joining is open, so anyone who has read the digest key" in run("verify")
    with host("auditor", store, AUDITABLE_JOIN="admitted"):
        assert "any key may still join" in run("verify", exit=1)
    with host("a", store, AUDITABLE_JOIN="admitted"):
        assert run_json("verify", exit=1) and pay("closing")
    with host("c", store):
        invited = refusal().split("admit ")[1].split("`")[0]
    with host("a", store, AUDITABLE_JOIN="admitted"):
        run("ledger", "admit", invited)
        assert run_json("verify")["fleet"]["admitted_not_joined"] == [invited]
    with host("c", store):
        pay("joining")
        run("bundle", "one", "-o", "one.json")
        for what in [], ["--chain"], ["one.json"]:
            fleet = run_json("verify", *what, "--key", first)["fleet"]
            standings = [(h["admitted"], h["vouched_for"], h["revoked"] is not None) for h in fleet["hosts"]]
            assert standings == [(True, True, False), (False, False, True), (True, False, False), (True, True, False)]
            assert fleet["hosts"][2]["key"] == rotated and (fleet["is_open"], fleet["was_open"]) == (False, True)
        said = run("verify", "one.json")
        assert all(words in said for words in ("by itself; revoked", "was open", "Only checkpoints kept elsewhere"))
        assert outside_verifier.check_ledger(store, rotated) == verified().records
        assert outside_verifier.check_bundle(Path("one.json").read_bytes(), first)
