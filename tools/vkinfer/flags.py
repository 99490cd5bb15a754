"""The flags that commands share, in llama.cpp's spellings. Their values are checked by Settings and Sampling."""

import argparse
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from vkbackend.errors import SettingError
from vkbackend.formats.progress import Progress
from vkbackend.messages import printable
from vkbackend.settings import (
    CACHE_TYPES,
    KERNELS,
    ROPE_SCALINGS,
    RUNTIMES,
    SPEC_TYPES,
    Sampling,
    Settings,
    names_of,
    recommended_sampling,
)
from vkbackend.text.reading import read_text


class Flag(NamedTuple):
    spellings: str
    metavar: str
    help: str


_CACHE_TYPES = ", ".join(CACHE_TYPES)
_GROUPS: dict[str, dict[str, Flag]] = {
    "context": {
        "ctx_size": Flag(
            "-c --ctx-size", "N", "tokens of context; 0 is the trained length, and auto the most that fits"
        ),
        "batch_size": Flag("-b --batch-size", "N", "an upper bound on -ub"),
        "ubatch_size": Flag("-ub --ubatch-size", "N", "prompt tokens in one step"),
        "ctx_checkpoints": Flag(
            "--ctx-checkpoints", "N", "prefixes that a recurrent or sliding model can go back to, for each of -np"
        ),
        "cache_ram": Flag("-cram --cache-ram", "MiB", "host memory for the prefixes that the device's cache evicts"),
        "rope_scaling": Flag("--rope-scaling", "KIND", f"{', '.join(ROPE_SCALINGS)}; by default the model's"),
        "rope_scale": Flag("--rope-scale", "X", "stretch the trained context by this factor"),
        "rope_freq_base": Flag("--rope-freq-base", "X", "RoPE's base; by default the model's"),
        "yarn_orig_ctx": Flag("--yarn-orig-ctx", "N", "the length that YaRN stretches; by default the model's"),
        "override_kv": Flag("--override-kv", "KEY=TYPE:VALUE", "replace metadata; TYPE is int, float, bool or str"),
    },
    "attention": {
        "flash_attn": Flag("-fa --flash-attn", "MODE", "on, off or auto"),
        "cache_type_k": Flag("-ctk --cache-type-k", "TYPE", f"how keys are stored: {_CACHE_TYPES}"),
        "cache_type_v": Flag("-ctv --cache-type-v", "TYPE", f"how values are stored: {_CACHE_TYPES}"),
        "kv_scratch": Flag("--kv-scratch", "MODE", "expand a quantized cache to F16 for prompts: on, off or auto"),
        "kv_scratch_size": Flag("--kv-scratch-size", "SIZE", "the most that this expansion may take, such as 64MiB"),
        "kv_splits": Flag("--kv-splits", "N", "parts that decode attention splits its keys into, or auto"),
    },
    "device": {
        "device": Flag(
            "-dev --device", "DEVICE", "an index or a name from `vkinfer probe`, or several; by default the strongest"
        ),
        "split_mode": Flag("-sm --split-mode", "MODE", "layer shares the layers out among the devices; none uses one"),
        "tensor_split": Flag("-ts --tensor-split", "N,N", "each device's share of the layers; by default, by memory"),
        "main_gpu": Flag("-mg --main-gpu", "N", "which of the devices -sm none uses"),
        "runtime": Flag("--runtime", "NAME", f"what drives the device: {', '.join(RUNTIMES)}"),
        "kernels": Flag("--kernels", "TIER", ", ".join(KERNELS)),
        "int8_activations": Flag(
            "--int8-activations", "MODE", "auto rounds inputs to 8 bits where that is faster; off never does"
        ),
        "limits": Flag("--limits", "LIMITS", "lower the device's limits: a profile, a probe file or NAME=VALUE,..."),
        "block_size": Flag("--block-size", "SIZE", "the size of the blocks that device memory is taken in"),
    },
    "host memory": {
        "fit": Flag("-fit --fit", "MODE", "on moves lookup tables and experts that don't fit to the host; off refuses"),
        "cpu_moe": Flag("-cmoe --cpu-moe", "", "keep all experts in host memory; the GPU still computes them"),
        "n_cpu_moe": Flag("-ncmoe --n-cpu-moe", "N", "keep the experts of the first N layers in host memory"),
        "n_gpu_layers": Flag("-ngl --n-gpu-layers --gpu-layers", "N", "keep only the last N layers on the device"),
        "override_tensor": Flag("-ot --override-tensor", "PATTERN=CPU", "keep the weights that match in host memory"),
        "expert_cache": Flag("--expert-cache", "SIZE", "device memory for the host's experts; by default what is free"),
    },
}
_DRAFTS = {
    "spec_type": Flag("--spec-type", "KIND", f"where guesses at the next tokens come from: {', '.join(SPEC_TYPES)}"),
    "model_draft": Flag("-md --model-draft --spec-draft-model", "FILE", "a smaller model that makes the guesses"),
    "spec_draft_n_max": Flag("--spec-draft-n-max", "N", "the most guesses that one step verifies, up to 7"),
    "spec_draft_p_min": Flag("--spec-draft-p-min", "X", "a draft head or model stops at a guess less likely than this"),
}
_SERVING = {"parallel": Flag("-np --parallel", "N", "requests that run at once; each may use all of -c")}
_SETTINGS = {name: flag for group in (*_GROUPS.values(), _DRAFTS, _SERVING) for name, flag in group.items()}
_DEFAULTS_BY_COMMAND = ("parallel", "ctx_checkpoints")
_SAMPLING = {
    "seed": Flag("-s --seed", "N", "the same seed gives the same text; by default random"),
    "temp": Flag("--temp --temperature", "X", "0 always takes the likeliest token"),
    "top_k": Flag("--top-k", "N", "keep this many tokens; 0 keeps all"),
    "top_p": Flag("--top-p", "X", "keep the likeliest tokens that add up to this probability"),
    "min_p": Flag("--min-p", "X", "drop tokens below this fraction of the likeliest"),
    "repeat_penalty": Flag("--repeat-penalty", "X", "1 is none"),
    "repeat_last_n": Flag("--repeat-last-n", "N", "tokens that the penalties look back; -1 is all"),
    "presence_penalty": Flag("--presence-penalty", "X", "taken from the logit of each token seen"),
    "frequency_penalty": Flag("--frequency-penalty", "X", "taken from a logit for each time its token was seen"),
    "typical_p": Flag("--typical --typical-p", "X", "keep the most typical tokens that add up to this probability"),
    "top_n_sigma": Flag("--top-nsigma --top-n-sigma", "X", "keep logits within this many deviations of the highest"),
    "xtc_probability": Flag("--xtc-probability", "X", "how often XTC drops the likeliest tokens"),
    "xtc_threshold": Flag("--xtc-threshold", "X", "XTC keeps only the last of the tokens that are this likely"),
    "dry_multiplier": Flag("--dry-multiplier", "X", "DRY's penalty for a token that would extend a repetition"),
    "dry_base": Flag("--dry-base", "X", "the factor by which it grows with each token of the repetition"),
    "dry_allowed_length": Flag("--dry-allowed-length", "N", "the length at which it starts"),
    "dry_penalty_last_n": Flag("--dry-penalty-last-n", "N", "tokens that DRY looks back; -1 is all"),
    "mirostat": Flag("--mirostat", "N", "version 1 or 2, which takes the place of the filters; 0 is off"),
    "mirostat_tau": Flag("--mirostat-ent --mirostat-tau", "X", "the surprise that it aims for, in bits"),
    "mirostat_eta": Flag("--mirostat-lr --mirostat-eta", "X", "its learning rate"),
    "dynatemp_range": Flag("--dynatemp-range", "X", "how far the temperature moves either way with the entropy"),
    "dynatemp_exponent": Flag("--dynatemp-exp --dynatemp-exponent", "X", "the power of the entropy in that"),
}
_SAMPLING_LISTS = {
    "dry_sequence_breakers": Flag(
        "--dry-sequence-breaker --dry-sequence-breakers", "TEXT", "ends a repetition; may be repeated, or none"
    ),
    "logit_bias": Flag("-l --logit-bias", "ID+X", "added to a token's logit, as 15+1 or 15-inf; may be repeated"),
}
_SAMPLERS = Flag("--samplers --sampling-seq", "A;B", "the samplers to run, in their order")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

Group = argparse._ActionsContainer


def add_model(parser: argparse.ArgumentParser, required: bool = True, several: bool = False) -> None:
    group, action = parser.add_argument_group("model"), "append" if several else "store"
    source, more = group.add_mutually_exclusive_group(required=required), "; may be repeated" * several
    source.add_argument("-m", "--model", action=action, metavar="FILE", help="a GGUF file" + more)
    source.add_argument(
        "-hf", "-hfr", "--hf-repo", action=action, metavar="REPO[:TAG]", help="a Hugging Face repository" + more
    )
    group.add_argument("-hff", "--hf-file", metavar="NAME", help="the repository's file, in place of a tag")
    group.add_argument("-hft", "--hf-token", metavar="TOKEN", help="for a gated repository; by default HF_TOKEN")
    group.add_argument("--offline", action="store_true", help="use only what was downloaded before")


def add_prompt(parser: argparse.ArgumentParser, required: bool = True) -> Group:
    group = parser.add_argument_group("prompt")
    source = group.add_mutually_exclusive_group(required=required)
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text, as it stands")
    source.add_argument("-f", "--file", metavar="FILE", help="a file with the text; - is standard input")
    group.add_argument("-e", "--escape", action="store_true", help="read \\n, \\r, \\t and \\\\ in -p as escapes")
    return group


def add_settings(parser: argparse.ArgumentParser, swept: Collection[str] = ()) -> None:
    """Adds the flags of every command with a model. A `swept` one collects texts, for its command to split."""
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name in flags:
            add_setting(group, name, name in swept)


def add_drafts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("drafts")
    for name in _DRAFTS:
        add_setting(group, name)
    spellings = "-hfd -hfrd --hf-repo-draft --spec-draft-hf"
    group.add_argument(*spellings.split(), metavar="REPO[:TAG]", help="a Hugging Face repository, in place of -md")


def add_setting(group: Group, name: str, swept: bool = False) -> None:
    flag = _SETTINGS[name]
    options: dict[str, Any] = {"action": "append"} if swept or name in ("override_kv", "override_tensor") else {}
    if name in ("flash_attn", "fit"):  # some llama.cpp command lines give it no value
        options |= {"nargs": "?", "const": "on"}
    if not flag.metavar:
        group.add_argument(*flag.spellings.split(), dest=name, action="store_true", help=flag.help)
        return
    default = None if name in _DEFAULTS_BY_COMMAND else getattr(Settings, name)
    _add(group, name, flag._replace(metavar=flag.metavar + ",..." * swept), default, **options)


def add_sampling(parser: argparse.ArgumentParser) -> Group:
    group = parser.add_argument_group("sampling")
    for name, flag in _SAMPLING.items():
        _add(group, name, flag, getattr(Sampling, name))
    for name, flag in _SAMPLING_LISTS.items():
        _add(group, name, flag, None, action="append")
    _add(group, "samplers", _SAMPLERS, ";".join(Sampling.samplers))
    group.add_argument("--ignore-eos", action="store_true", help="never choose a token that ends the text")
    return group


def _add(group: Group, name: str, flag: Flag, default: object, **options: Any) -> None:
    shown = "" if default in (None, ()) else f" (default: {default})"
    group.add_argument(*flag.spellings.split(), dest=name, metavar=flag.metavar, help=flag.help + shown, **options)


def settings_of(args: argparse.Namespace, **changes: Any) -> Settings:
    given = _given(args, Settings) | changes
    if repository := getattr(args, "hf_repo_draft", None):
        if "model_draft" in given:
            raise SettingError("-md and -hfd each name a draft model; give only one")
        given["model_draft"] = _fetched(args, repository, None)
    return Settings(**given)


def sampling_of(args: argparse.Namespace, metadata: Mapping[str, Any] | None = None) -> Sampling:
    """With a model's `metadata`, what it recommends stands in for the flags that are left out."""
    return replace(recommended_sampling(metadata or {}), **_given(args, Sampling))


def _given(args: argparse.Namespace, kind: type[Any]) -> dict[str, Any]:
    return {name: value for name in names_of(kind) if (value := getattr(args, name, None)) is not None}


def model_path(args: argparse.Namespace, progress: Progress | None = None) -> Path:
    """Returns the file that -m names, or that -hf fetches."""
    if args.hf_repo is None:
        return Path(args.model)
    spec = f"{args.hf_repo.partition(':')[0]}:{args.hf_file}" if args.hf_file else args.hf_repo
    return _fetched(args, spec, progress)


def _fetched(args: argparse.Namespace, repository: str, progress: Progress | None) -> Path:
    from vkbackend.formats.hub.fetch import fetch_model
    from vkbackend.formats.hub.repository import Access

    return fetch_model(repository, progress, Access(args.hf_token, args.offline))


def has_prompt(args: argparse.Namespace) -> bool:
    return args.prompt is not None or args.file is not None


def prompt_text(args: argparse.Namespace) -> str:
    if args.file is not None:
        return read_text(args.file)
    text: str = args.prompt
    return re.sub(r"""\\([nrt'"\\])""", lambda found: _ESCAPES.get(found[1], found[1]), text) if args.escape else text


def prompt_name(args: argparse.Namespace) -> str:
    """Returns what a message calls the prompt."""
    return "the prompt" if args.file in (None, "-") else f"the prompt in {printable(args.file, 1000)}"
