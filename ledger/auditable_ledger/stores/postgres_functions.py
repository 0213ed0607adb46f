"""SQLite's functions that the views and the manual's queries use, for PostgreSQL."""

FUNCTIONS = {
    "json_extract": r"""CREATE FUNCTION json_extract(document TEXT, path TEXT) RETURNS TEXT
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN jsonb_path_query_first(replace(document, '\u0000', '\u2400')::jsonb, path::jsonpath) #>> '{}'""",
}
