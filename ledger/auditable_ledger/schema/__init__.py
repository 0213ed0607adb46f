"""The tables, how records project into them, and the SQL that both stores share."""
