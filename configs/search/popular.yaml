# @package _global_
scheduler: none
search: {}
