"""The limits table and sub-runs, worked out from plain lists. It shares no code with the product.

Times are milliseconds. Each check gives None, or (reason, settled, held, requested).
"""

MICROS_PER_TOKEN = {"house": (1, 10), "free": (0, 0)}
MICROS_PER_TOOL = {"p": 55}


def price(model, input_tokens, output_tokens):
    rates = MICROS_PER_TOKEN.get(model)
    return rates and rates[0] * input_tokens + rates[1] * output_tokens


class NaiveClock:
    now = 0


class NaiveRun:
    def __init__(self, limits, parent=None):
        self.limits, self.clock = limits, parent.clock if parent else NaiveClock()
        self.line = [self, *parent.line] if parent else [self]  # whose limits bind it
        self.family = []  # itself and all its descendants, whose use counts against its limits
        for run in self.line:
            run.family.append(self)
        self.began, self.ended = self.now, None
        self.reason = None  # for which it ended
        self.halt, self.refused_by = None, None
        self.steps = []  # [start, end or None, implicit]
        self.calls = []  # {"model", "input", "output", "held"}
        self.tools = []  # names
        self.bills = []  # one for each tool: {"micros", "held"}
        self.seen = []  # in order of starting: None while running, else (tool, kind, result)

    @property
    def now(self):
        return self.clock.now

    def open_steps(self):
        return [step for step in self.steps if step[1] is None]

    def times(self):
        busy = [step[:2] for step in self.steps] + [(r.began, r.ended) for r in self.family[1:]]
        spans = [range(start, self.now if end is None else end) for start, end in busy]
        return {"active": len(set().union(*spans)), "elapsed": self.now - self.began}

    def timeout(self):
        limited = [
            (run.limits[f"max_{kind}_time"], ms)
            for run in self.line
            for kind, ms in run.times().items()
        ]
        return min(((limit - ms) / 1000 for limit, ms in limited if limit), default=None)

    def first_refusal(self, check):
        """Put a check to the run's own limits, and then to each ancestor's, the nearest first."""
        for run in self.line:
            if halt := check(run):
                self.refused_by = run
                return halt
        return None

    def check_ancestors(self):
        return next(((run.reason, 0, 0, None) for run in self.line[1:] if run.halt), None)

    def check_time(self):
        for kind, ms in self.times().items():
            if 0 < self.limits[f"max_{kind}_time"] <= ms:
                return f"limit_{kind}_time", ms, 0, 0
        return None

    def check_streaks(self):
        seen = [each for each in self.seen if each]
        failures = 0
        for _, kind, _ in seen:
            failures = 0 if kind == "tool_result" else failures + 1
        if failures >= self.limits["max_consecutive_tool_failures"]:
            return "repeated_tool_failures", failures, 0, 0

        def repeats(size):
            block, times = seen[-size:], 0
            if len(set(block)) < min(size, 2) or any(tool is None for tool, _, _ in block):
                return 0
            while len(block) == size and seen[-size * (times + 1) :] == block * (times + 1):
                times += 1
            return times

        own = self.limits["tools"].get(seen[-1][0], {}) if seen else {}
        if repeats(1) >= own.get("loop_threshold", self.limits["loop_threshold"]):
            return "loop_detected", repeats(1), 0, 0
        if 0 < self.limits["cycle_threshold"] <= (most := max(map(repeats, range(2, 9)))):
            return "loop_detected", most, 0, 0
        return None

    def check_step(self):
        if len(self.steps) >= self.limits["max_steps"]:
            return "limit_steps", len(self.steps), 0, 1
        return self.check_streaks()

    def check_call(self, model, input_tokens, cap):
        calls = [call for run in self.family for call in run.calls]
        if 0 < self.limits["max_model_calls"] <= len(calls):
            return "limit_model_calls", len(calls), 0, 1
        tokens = cap and input_tokens + cap
        cost = price(model, input_tokens, cap or 0) if cap or model == "free" else None
        for reason, limit, requested, amount in (
            ("limit_tokens", "max_total_tokens", tokens, lambda _, given, made: given + made),
            ("limit_cost", "max_cost", cost, price),
        ):
            settled, held = total(calls, amount, held=False), total(calls, amount, held=True)
            if limit == "max_cost":
                settled, held = self.spent(held=False), self.spent(held=True)
            value = self.limits[limit]
            if value and (requested is None or settled + held + requested > value):
                return reason, settled, held, requested
        return None

    def spent(self, held):
        calls = [call for run in self.family for call in run.calls]
        bills = [bill for run in self.family for bill in run.bills if bill["held"] == held]
        return total(calls, price, held) + sum(bill["micros"] for bill in bills)

    def check_tool(self, name):
        tools = [tool for run in self.family for tool in run.tools]
        own = self.limits["tools"].get(name, {}).get("max_calls", 0)
        for limit, started in (self.limits["max_tool_calls"], len(tools)), (own, tools.count(name)):
            if 0 < limit <= started:
                return "limit_tool_calls", started, 0, 1
        amounts = self.spent(held=False), self.spent(held=True), MICROS_PER_TOOL.get(name, 0)
        if amounts[-1] and 0 < self.limits["max_cost"] < sum(amounts):
            return "limit_cost", *amounts
        return None

    def start(self):
        return self.check_ancestors() or self.first_refusal(NaiveRun.check_time)

    def start_step(self, implicit=False):
        for step in self.open_steps():
            if step[2]:
                step[1] = self.now
        halt = (
            self.check_ancestors() or self.check_step() or self.first_refusal(NaiveRun.check_time)
        )
        if not halt:
            self.steps.append([self.now, None, implicit])
        return halt

    def start_call(self, model, input_tokens, cap):
        if all(step[2] for step in self.open_steps()) and (halt := self.start_step(True)):
            return halt
        caps = [cap, *(run.limits["max_output_tokens_per_call"] for run in self.line)]
        cap = min(filter(None, caps), default=None)
        halt = self.check_ancestors() or self.first_refusal(
            lambda run: run.check_time() or run.check_call(model, input_tokens, cap)
        )
        if not halt:
            self.calls.append(
                {"model": model, "input": input_tokens, "output": cap or 0, "held": True}
            )
        return halt

    def start_tool(self, name):
        halt = self.check_ancestors() or self.first_refusal(
            lambda run: run.check_time() or run.check_tool(name)
        )
        if not halt:
            self.tools.append(name)
            self.bills.append({"micros": MICROS_PER_TOOL.get(name, 0), "held": True})
            self.seen.append(None)
        return halt

    def stop(self, halt):
        self.halt = halt
        self.end(halt[0])

    def end(self, reason):
        self.reason, self.ended = reason, self.now
        for step in self.open_steps():
            step[1] = self.now

    def leave(self, halted_child=None):
        """Leave the run's block, in the ordinary way or by a sub-run's halt."""
        for call in self.calls + self.bills:
            call["held"] = False
        if self.halt:
            return
        if halted_child is None:
            self.end(None)
        elif halted_child.refused_by in self.line:
            self.refused_by = halted_child.refused_by
            self.stop(halted_child.halt)
        elif halt := self.first_refusal(NaiveRun.check_time):
            self.stop(halt)
        else:
            self.end("agent_error")


def total(calls, amount, held):
    calls = [call for call in calls if call["held"] == held]
    return sum(amount(call["model"], call["input"], call["output"]) or 0 for call in calls)
