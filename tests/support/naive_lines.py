"""The streaks of one line of conversation, from plain lists. It shares no code with the product."""

USER_SPOKE = "an answer, and then a new user message"


class NaiveLine:
    def __init__(self, limits):
        self.limits = limits
        self.history = []  # USER_SPOKE, or a batch: a sorted list of (tool, result, failed)

    def add_batch(self, observations):
        self.history.append(sorted(observations))

    def check(self):
        """None, or the (reason, count) for which its next step is refused."""
        failures = 0
        for batch in self.history:
            if batch != USER_SPOKE:
                failures = failures + 1 if all(failed for _, _, failed in batch) else 0
        if failures >= self.limits["max_consecutive_tool_failures"]:
            return "repeated_tool_failures", failures
        since = []
        for batch in self.history:
            since = [] if batch == USER_SPOKE else [*since, tuple(batch)]

        def repeats(size):
            block, times = since[-size:], 0
            if len(block) < size or len(set(block)) < min(size, 2):
                return 0
            while since[-size * (times + 1) :] == block * (times + 1):
                times += 1
            return times

        if repeats(1) >= self.limits["loop_threshold"]:
            return "loop_detected", repeats(1)
        if 0 < self.limits["cycle_threshold"] <= (most := max(map(repeats, range(2, 9)))):
            return "loop_detected", most
        return None
