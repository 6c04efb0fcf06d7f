"""From BUILD files to checked rules, from rules to actions, and from results to buildtc-out."""
