"""Internal: trials in, leaderboard out."""
