"""How processes on one host meet: the protocol, the socket, the spool and leases."""
