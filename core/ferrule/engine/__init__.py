"""The loop, the scheduler and the block pool. They work on integers, and import no torch."""
