"""The pure rules of choreographies: who takes which event, and how a correlation is undone."""
