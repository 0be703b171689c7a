# @package _global_
# Fitted in one call, which counts as one epoch.
epochs: 1
