"""Our ids and masks against transformers', on the real models' templates that TRL installs."""

import collections

from tests.torch import templates


def test_every_template_gives_the_ids_of_transformers_and_a_mask_like_its_marks(hub_file):
    hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    masks = collections.Counter()
    for name, kind, own, plain, twin in templates.compared():
        verdict = templates.ids_verdict(own, plain)
        # These put a message's text after the results of its calls, where no mask is certain.
        may_refuse = "gemma" in name and kind == "call with text"
        assert verdict != "other ids" and (may_refuse or "refused" not in verdict), (name, kind)
        masks[templates.mask_verdict(own, twin)] += 1
    assert masks["the same mask"] > 200
    assert masks["other turns"] == masks["another difference"] == 0
