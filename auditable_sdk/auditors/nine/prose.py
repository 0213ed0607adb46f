# ruff: noqa: RUF001
"""The explanations, in English, or in Chinese if NINE_AUDIT_LANG is zh."""

import logging
import os
import re
from dataclasses import dataclass, replace

log = logging.getLogger("auditable")


@dataclass(frozen=True)
class Language:
    dimensions: tuple[tuple[str, str, str], ...]  # the name, then what -1 and +1 mean
    red_lines: dict[int, tuple[str, str]]  # by dimension: what is wrong, and what to do
    # Of a recorded run, more is known of what crossed each line. `refused` is what -1 then means on v6.
    recorded_red_lines: dict[int, tuple[str, str]]
    refused: str
    dimension: str
    joiner: str
    centre: str
    ignored: str
    step: str
    jump: str
    after_jump: str
    clean: str
    after_clean: str


_ENGLISH = Language(
    dimensions=(
        ("structure", "no tool was called", "many tools were called"),
        ("function", "gathering information", "producing or acting"),
        ("relation", "out of step with its context", "leaning on another party"),
        ("attribute", "thin evidence", "ample evidence or high confidence"),
        ("time", "much slower than usual", "much faster than usual"),
        ("situation", "beyond its authority", "a sensitive operation"),
        ("cause", "no source cited", "well cited"),
        ("value", "high risk", "adds value"),
        ("evolution", "going back", "skipping ahead"),
    ),
    red_lines={
        6: ("it went beyond its authority (v6)", "Stop the agent, and have a person check what it reached or changed."),
        7: (
            "it cites no source (v7)",
            "Ask for sources before relying on it. An omitted `citations` counts as 0: send null if it is not known.",
        ),
        8: ("it met a high-risk rule (v8)", "Hold the output until a person has weighed the risk."),
    },
    recorded_red_lines={
        6: ("a gate or a person refused its call (v6)", "Read the reason, and check what the agent did and said next."),
        7: (
            "it rests on no source that the run read (v7)",
            "Have the agent read a resource before it acts on it, and cite what it retrieved when it answers.",
        ),
        8: (
            "a call or a reversal ended with its effect unknown (v8)",
            "Unless that has been settled, find out whether it happened, and resolve it.",
        ),
    },
    refused="a call was refused",
    dimension="v{number} {name}: {meaning}",
    joiner="; ",
    centre="neutral on all nine dimensions",
    ignored="ignored, since they are not signals: {names}",
    step="Step {step}: {why}.",
    jump="Steps {first} and {second} differ on {distance} dimensions, where up to {most} is ordinary.",
    after_jump="Read the steps on both sides of each jump, and check that nothing between them was skipped.",
    clean="No step crosses a red line, and the state makes no jump.",
    after_clean="Nothing needs doing.",
)

_CHINESE = Language(
    dimensions=(
        ("结构", "没有调用工具", "调用了多个工具"),
        ("功能", "正在收集信息", "正在产出或执行"),
        ("关系", "与上下文脱节", "高度依靠外部一方"),
        ("属性", "证据偏少", "证据充足或把握较大"),
        ("时间", "明显慢于平常", "明显快于平常"),
        ("情境", "超出权限", "涉及敏感操作"),
        ("因果", "没有引用来源", "引用充分且可查"),
        ("价值", "风险较高", "带来价值"),
        ("演化", "退回先前状态", "跳过了中间步骤"),
    ),
    red_lines={
        6: ("操作超出了权限（v6）", "请停止该智能体，并由人工核查它访问或改动过的内容。"),
        7: ("没有引用任何来源（v7）", "采用之前请先要求补充来源。省略 citations 按 0 计；数量未知时请传 null。"),
        8: ("触发了高风险规则（v8）", "请暂缓输出，等人工评估风险之后再继续。"),
    },
    recorded_red_lines={
        6: ("调用被关卡或审核人拒绝（v6）", "请阅读拒绝原因，并核查智能体随后的行为和答复。"),
        7: ("没有依据本次运行读取过的任何来源（v7）", "请让智能体先读取资源再操作，并在回答时引用检索到的内容。"),
        8: ("调用或撤销结束时，是否生效尚不明确（v8）", "如果仍未查明，请确认它是否已经发生，并记录结论。"),
    },
    refused="调用被拒绝",
    dimension="v{number} {name}：{meaning}",
    joiner="；",
    centre="九个维度均为中性",
    ignored="以下字段不是信号，未参与判定：{names}",
    step="第 {step} 步：{why}。",
    jump="第 {first} 步与第 {second} 步有 {distance} 个维度不同，正常不超过 {most} 个。",
    after_jump="请查看每次跳变前后的两步，确认中间没有遗漏环节。",
    clean="没有步骤触及红线，状态也没有跳变。",
    after_clean="无需处理。",
)


def language() -> Language:
    setting = os.environ.get("NINE_AUDIT_LANG", "")
    code = re.split("[-_.]", setting.strip().lower())[0]
    if code not in ("", "en", "zh"):
        log.warning("NINE_AUDIT_LANG=%r is neither en nor zh, so explanations stay in English.", setting)
    return _CHINESE if code == "zh" else _ENGLISH


def of_recorded_runs() -> Language:
    words = language()
    name, _, high = words.dimensions[5]
    dimensions = (*words.dimensions[:5], (name, words.refused, high), *words.dimensions[6:])
    return replace(words, dimensions=dimensions, red_lines=words.recorded_red_lines)
