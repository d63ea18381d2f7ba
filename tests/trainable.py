"""A stand-in's networks as the modules that people train, and their talker as the original's converters save it."""

import json
from functools import cache

import torch
from talker_samples import source
from tokenizers import AddedToken
from torch import nn

from cosyexport.models.talker import Talker

TEXT = [11, 257, 151646, 40, 300]
SPEECH = [7, 6000, 12]
LAYOUTS = {
    3: ["<|sos|>", "<|eos1|>", "<|task_id|>", "<|fill|>", *(f"<|s_{n}|>" for n in range(6565, 6761))],
    2: ["<|eos1|>", "<|eos2|>", "<|eos3|>", "<|sos|>", "<|task_id|>"],
}


class OriginalTalker(nn.Module):
    """The original's tensor names around transformers' Qwen2."""

    def __init__(self, model):
        from transformers import Qwen2Config, Qwen2ForCausalLM

        super().__init__()
        dims, weights, _ = source(model)
        self.dims = talker = dims.talker
        with torch.device("meta"):
            self.llm = nn.Module()
            self.llm.model = Qwen2ForCausalLM(Qwen2Config.from_pretrained(model / "CosyVoice-BlankEN"))
            self.speech_embedding = nn.Embedding(talker.head_size, talker.width)
            self.llm_decoder = nn.Linear(talker.width, talker.head_size, bias=talker.head_bias)
            if dims.family == 2:
                self.llm_embedding = nn.Embedding(2, talker.width)
        state = {name: tensor.clone() for name, tensor in weights.items()}
        state["llm.model.lm_head.weight"] = weights["llm.model.model.embed_tokens.weight"].clone()
        self.load_state_dict(state, assign=True)
        qwen = self.llm.model.model
        qwen.rotary_emb = type(qwen.rotary_emb)(qwen.config)

    @torch.no_grad()
    def logits(self):
        """After each position of a short prompt, through whatever PEFT has put around the modules."""
        qwen = self.llm.model
        qwen = qwen.get_base_model() if hasattr(qwen, "get_base_model") else qwen
        if hasattr(self, "llm_embedding"):
            sos, task = self.llm_embedding(torch.tensor([[0], [1]]))
        else:
            sos, task = self.speech_embedding(torch.tensor([[self.dims.sos], [self.dims.task]]))
        text = qwen.model.embed_tokens(torch.tensor(TEXT))
        prompt = torch.cat([sos, text, task, self.speech_embedding(torch.tensor(SPEECH))])
        return self.llm_decoder(qwen.model(inputs_embeds=prompt[None]).last_hidden_state[0])


def prompt_ids(talker):
    """In the reference's numbering."""
    return [talker.text_vocab + talker.sos, *TEXT, *(talker.text_vocab + token for token in (talker.task, *SPEECH))]


@torch.no_grad()
def reference_logits(checkpoint):
    talker = Talker.from_weights(checkpoint.dims.talker, checkpoint.weights("llm"))
    ids = torch.tensor(prompt_ids(talker.dims))
    return talker(ids, torch.arange(len(ids)))


@torch.no_grad()
def greedy_tokens(dims, weights, count=12):
    talker = Talker.from_weights(dims.talker, weights)
    ids = prompt_ids(talker.dims)
    for _ in range(count):
        logits = talker(torch.tensor(ids), torch.tensor([len(ids) - 1]))[0, : talker.dims.speech_tokens]
        ids.append(talker.dims.text_vocab + int(logits.argmax()))
    return ids[-count:]


def as_modules(weights):
    """A tree of linear layers, convolutions and embeddings with these tensors. It cannot run, but PEFT can wrap it."""
    root = nn.Module()
    for name, weight in weights.items():
        *path, leaf = name.split(".")
        if leaf != "weight" or weight.ndim == 1:
            continue
        parent = root
        for part in path[:-1]:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        bias = weights.get(name.removesuffix("weight") + "bias")
        if "embedding" in path[-1]:
            layer = nn.Embedding(*weight.shape)
        else:
            kind = nn.Linear if weight.ndim == 2 else nn.Conv1d
            layer = kind(weight.shape[1], len(weight), *weight.shape[2:], bias=bias is not None)
        layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        parent.add_module(path[-1], layer)
    return root


def adapted(module, config=None, **lora):
    """`module` wrapped by PEFT, with every trainable tensor moved as by training."""
    import peft

    torch.manual_seed(0)
    lora = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]} | lora
    wrapped = peft.get_peft_model(module, config or peft.LoraConfig(**lora))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return wrapped.eval()


@cache
def joint_tokenizer(model, spare=0):
    """As the original's converters make it, and the id of its first speech token. `spare` tokens come before that."""
    from transformers import PreTrainedTokenizerFast

    dims, _, text = source(model)
    tokenizer = type(text).from_str(text.to_str())
    tokenizer.add_tokens([f"<spare{n}>" for n in range(spare)])
    offset = tokenizer.get_vocab_size()
    tokenizer.add_tokens([AddedToken(name) for name in (*(f"<|s_{n}|>" for n in range(6561)), *LAYOUTS[dims.family])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer), offset


@torch.no_grad()
def converted(model, offset):
    """The talker as one Qwen2ForCausalLM, with the layout of the original's converters."""
    talker = OriginalTalker(model)
    qwen, head = talker.llm.model, talker.llm_decoder
    speech = torch.cat([table.weight for name, table in talker.named_children() if name.endswith("embedding")])
    qwen.config.tie_word_embeddings = False
    qwen.resize_token_embeddings(offset + len(speech), pad_to_multiple_of=128, mean_resizing=False)
    qwen.model.embed_tokens.weight[offset : offset + len(speech)] = speech
    qwen.lm_head.weight[offset : offset + len(head.weight)] = head.weight
    if head.bias is not None:
        qwen.lm_head.bias = nn.Parameter(torch.full([len(qwen.lm_head.weight)], -torch.inf))
        qwen.lm_head.bias[offset : offset + len(head.bias)] = head.bias
    return qwen


@torch.no_grad()
def joint_logits(qwen, offset, talker):
    ids = [offset + talker.sos, *TEXT, *(offset + token for token in (talker.task, *SPEECH))]
    return qwen(input_ids=torch.tensor([ids])).logits[0, :, offset : offset + talker.head_size]


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
