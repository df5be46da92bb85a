"""Scheduling, pages, drafts and recovery: pure state, with no tensors, threads, clock or I/O."""
