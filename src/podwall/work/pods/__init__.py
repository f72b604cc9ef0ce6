"""Running a pod: its members' turns, its rounds, and the wall's decision."""
