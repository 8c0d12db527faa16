"""Job execution: submission, the Celery queue, worker processes and recovery from failures."""
