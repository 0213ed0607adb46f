"""The tables, how records project into them, and the SQL and the checks that both stores share."""
