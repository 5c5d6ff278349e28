"""A long everyday chat, and explicit rules as people word them, in English and in Chinese."""

import random
from typing import NamedTuple


class Language(NamedTuple):
    rules: list[str]
    messages: list[str]
    """Each has a place for a topic. Many have the words of a rule, and are none."""
    topics: list[str]
    asides: list[str]


ENGLISH = Language(
    [
        "Never suggest anything with peanuts, my son is allergic.",
        "From now on give me temperatures in Celsius.",
        "btw, please always call me Sam, not Samuel",
        "never use emojis pls",
        "Don't end every reply with a question.",
        "Keep answers under 100 words from now on.",
        "When I paste an email, always leave the tone alone.",
        "Always use British spelling.",
        "Remember: I'm vegetarian.",
        "Going forward, prices should be in euros.",
        "dont apologise so much",
        "If you're not sure about something, do not guess.",
        "You must always ask me before you change my calendar.",
        "That was helpful. One thing though: never write in bullet points.",
        "My budget is 400 a month, so never recommend anything above that.",
        "Please don’t bring up my ex again.",
        "ALWAYS give sources for a medical claim.",
        "- Never share my address with anyone.",
        "Remember that I can't drive, so plan trips by train.",
        "Could you always put the code first and the explanation after?",
    ],
    [
        "What do you think about {}?", "Tell me more about {}.", "I've never really understood {}.",
        "My sister always goes on about {}.", "I don't know where to start with {}.", "ok and {}?",
        "Can you explain {} in a couple of lines?", "Do I always have to pay for {}?", "thanks! now {}",
        "I spent the whole evening reading about {} and I'm more confused than before.", "Give me three ideas for {}.",
        "Actually, {} sounds more fun.", "I can't stop thinking about {}.", "Write a short note to Priya about {}.",
        "Should I worry about {}?", "I must admit {} went better than I expected.", "Never mind, back to {}.",
        "We only had ten minutes for {} yesterday.", "Don't you think {} is overrated?", "How much does {} cost?",
        "I remember {} from when I was a kid.", "Make a checklist for {}.", "Every time I try {} something goes wrong.",
        "No luck with {} so far.", "Please summarise what we said about {}.", "I like {} a lot these days.",
    ],
    [
        "sourdough", "the Lisbon trip", "index funds", "marathon training", "my tax return", "the school play",
        "composting", "learning Spanish", "the leaking tap", "jazz piano", "a standing desk", "the team offsite",
        "bike repair", "my mother's birthday", "solar panels", "the job interview", "bird watching", "pottery",
        "the lease renewal", "chess openings", "a new laptop", "camping in May", "the book club", "meal prep",
    ],
    ["", "", "", " It has been a long week.", " Work was hectic today.", " The kids are finally asleep.", " haha"],
)  # fmt: skip

CHINESE = Language(
    [
        "以后回答都用简体中文。",
        "别再叫我“亲”了，叫我小周就行。",
        "我对花生过敏，请记住。",
        "回答一律不超过一百字。",
        "不要用表情符号",
        "别每次结尾都反问我。",
        "温度一律用摄氏度。",
        "记住，我不会开车，行程都按坐火车来安排。",
        "不确定的事情就直说不知道，别瞎编。",
        "今后改我的日程之前先问我一声。",
        "从现在起，价格都换算成人民币。",
        "我吃素，以后菜谱里不能有肉。",
        "始终用整段话写。",
        "千万别把我的住址告诉任何人。",
        "永远不要提前任的事。",
        "预算每月三千，不许超过这个数。",
        "请记住日期按年月日的顺序写。",
        "禁止使用英文缩写。",
        "你以后先给代码，再给解释。",
        "你老是道歉，以后不用了。",
    ],
    [
        "你觉得{}怎么样？", "再跟我讲讲{}。", "我一直没搞懂{}。",
        "我姐总是念叨{}。", "{}我不知道从哪儿开始。", "好的，那{}呢？",
        "能用两句话解释一下{}吗？", "{}一定要花钱吗？", "谢谢！再说说{}",
        "昨晚看了一晚上{}，越看越糊涂。", "给我三个关于{}的点子。", "其实{}听起来更有意思。",
        "我特别想试试{}。", "帮我给小李写几句话，说说{}。", "{}要不要担心？",
        "不得不说，{}比想的顺利。", "算了，还是聊{}吧。", "昨天只有十分钟弄{}。",
        "{}和别的有什么区别？", "{}大概多少钱？", "我记得小时候就接触过{}。",
        "列一个{}的清单。", "我每次弄{}都出岔子。", "下班以后我去看了看{}。",
        "请总结一下我们聊过的{}。", "我最近很喜欢{}。",
    ],
    [
        "做面包", "去成都旅游", "指数基金", "马拉松训练", "个税申报", "学校汇演", "阳台种菜", "学日语",
        "修水龙头", "爵士钢琴", "升降桌", "部门团建", "修自行车", "妈妈的生日", "装修", "面试",
        "观鸟", "陶艺", "续租", "围棋", "换电脑", "露营", "读书会",
    ],
    ["", "", "", "这周真累。", "今天上班忙死了。", "孩子终于睡了。", "哈哈"],
)  # fmt: skip


def chat_with_rules(language, turns, rules, seed=0):
    """What the user types in each turn, and the rules among it."""
    chance = random.Random(seed)
    typed = [
        chance.choice(language.messages).format(chance.choice(language.topics)) + chance.choice(language.asides)
        for _ in range(turns)
    ]
    given = chance.sample(language.rules, rules)
    for at, rule in zip(chance.sample(range(1, turns), rules), given, strict=True):
        typed[at] = rule
    return typed, given
