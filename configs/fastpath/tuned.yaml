# @package model
# Searches for ten minutes at most. Remove `tune` to replay the plan.
fastpath:
  tune: 600
  plan: fastpath-plan.json
