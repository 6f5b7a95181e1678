"""Distils a target model into a draft model. See docs/distill.md."""
