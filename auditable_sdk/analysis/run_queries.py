"""The SQL that lists runs, and that reads one. The latter starts from the run, so a large ledger costs no more."""

# The newest ?2 runs, or all for -1; of the agent ?1, unless that is null.
LISTING = """SELECT run_id, agent, started_at,
    (SELECT count(*) FROM steps AS s WHERE s.run_id = r.run_id) AS steps,
    (SELECT count(*) FROM actions AS a WHERE a.run_id = r.run_id) AS actions
FROM (SELECT * FROM runs WHERE ?1 IS NULL OR agent = ?1 ORDER BY started_at DESC, seq DESC LIMIT ?2) AS r
ORDER BY started_at DESC, seq DESC"""

VERSION = """SELECT
    (SELECT count(*) || ' ' || max(iif(end_seq > seq, end_seq, seq)) FROM step_rows WHERE run_id = :run) AS steps,
    (SELECT count(*) FROM step_rows AS s CROSS JOIN touches USING (step_id) WHERE s.run_id = :run) AS touches,
    (SELECT count(*) FROM step_rows AS s CROSS JOIN edges USING (step_id) WHERE s.run_id = :run) AS edges,
    (SELECT sum(rev) FROM actions WHERE run_id = :run) AS changes
FROM runs WHERE run_id = :run"""

# A gate's keyed digest tells apart arguments that redaction made alike.
STEPS = """SELECT step_id, parent_id, kind, name, agent, status, error,
    iif(kind = 'decision', NULL, coalesce((
        SELECT args_digest FROM actions WHERE action_id = steps.action_id AND steps.kind = 'tool_call'
    ), args)) AS args,
    iif(kind = 'decision', NULL, result) AS result
FROM steps WHERE run_id = :run AND kind <> 'audit' ORDER BY started_at IS NULL, started_at, seq"""

ERASED = """SELECT count(*) AS steps FROM step_rows AS s
WHERE run_id = :run AND kind <> 'audit' AND NOT EXISTS (SELECT 1 FROM payloads WHERE seq = s.seq)
    AND (SELECT json_extract(body, '$.payload') FROM records WHERE seq = s.seq) IS NOT NULL"""

EDGES = """SELECT e.step_id, e.depends_on, e.resource, e.grade
FROM step_rows AS s CROSS JOIN edges AS e USING (step_id) WHERE s.run_id = :run
ORDER BY s.step_id, e.depends_on, e.resource"""

# `writer` is as in the `dependencies` view, which SQLite would work out for the whole ledger.
TOUCHES = """SELECT t.step_id, t.run_id, t.resource, t.mode, t.grade, t.at,
    w.step_id AS writer, w.scope = 'merge' AS merged
FROM step_rows AS s CROSS JOIN touches AS t USING (step_id)
LEFT JOIN touches AS w ON w.resource = t.resource AND w.mode = 'write' AND w.step_id <> t.step_id AND w.at = (
    SELECT at FROM touches
    WHERE t.mode = 'read' AND resource = t.resource AND mode = 'write' AND at < t.at AND step_id <> t.step_id
    ORDER BY at DESC LIMIT 1
) WHERE s.run_id = :run ORDER BY s.step_id, t.resource, t.mode, t.at"""

HISTORY = "SELECT step_id, mode, at, scope FROM touches WHERE resource = ? ORDER BY at, mode, step_id"

OTHER = "SELECT run_id, name FROM step_rows WHERE step_id = :step AND run_id IS NOT :run"

OTHERS = """WITH mine AS MATERIALIZED (
    SELECT t.resource, t.mode, t.at FROM step_rows AS s CROSS JOIN touches AS t USING (step_id) WHERE s.run_id = :run
)
SELECT w.resource, w.at, w.run_id
FROM (SELECT resource, min(at) AS at FROM mine WHERE mode = 'read' GROUP BY resource) AS r
CROSS JOIN touches AS w ON w.resource = r.resource AND w.mode = 'write' AND w.at > r.at
    AND w.at < (SELECT max(at) FROM mine WHERE mode = 'write')
WHERE w.run_id <> :run AND (SELECT status FROM step_rows WHERE step_id = w.step_id) = 'ok'"""

ACTIONS = """SELECT a.step_id, a.status, a.verdict, a.reason, a.error, a.blind, a.shadow, a.decision_id,
    p.detail, p.states,
    (SELECT json_extract(body, '$.action.verdict') FROM records WHERE seq = a.intent_seq) AS first_verdict
FROM actions AS a LEFT JOIN payloads AS p ON p.seq = a.intent_seq WHERE a.run_id = :run ORDER BY a.seq"""
