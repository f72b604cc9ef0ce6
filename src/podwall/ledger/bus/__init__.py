"""The ledger as a bus: published events, their deliveries, and the outbox for a broker."""
