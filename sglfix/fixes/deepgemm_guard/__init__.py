"""Repairs DeepGEMM, tries it before weights load, and falls back. See its record in patches/."""

from sglfix.fixes.deepgemm_guard import deaths, hooks, repair, toolkit
from sglfix.fixes.site import Patch

PATCHES: dict[str, Patch] = {
    "before-deepgemm": toolkit.turn_deepgemm_off_without_nvcc,
    "indexer-over-read": repair.compile_from_repaired_headers,
    "guarded-build": hooks.decide_before_weights_load,
    "whole-start": deaths.watch_start,
}
