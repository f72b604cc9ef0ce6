"""What a worker does on either engine. Each folder is one concept; `tasks` is the way in."""
