"""A worker's side of choreographies: publishing, receiving, and the connection to a broker."""
