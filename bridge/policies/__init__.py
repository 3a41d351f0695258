"""Whatever chooses actions outside training: trained policies and baselines. Nothing here imports Ray or torch."""
