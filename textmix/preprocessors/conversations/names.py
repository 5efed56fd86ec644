"""The names that fine-tuning files use, after the docs of OpenAI, TRL, LLaMA-Factory and axolotl.

Where a tuple lists several names for one thing, the first is the usual one.
"""

# The fields of a record.
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "query")
PROMPT_INPUT = ("input", "context")  # It follows the prompt on a new line, or stands for it.
ANSWER = ("completion", "output", "response", "answer")
CHOSEN = ("chosen", "chosen_response", "preferred_output", "preferred_completion")
REJECTED = ("rejected", "rejected_response", "non_preferred_output", "non_preferred_completion")
SYSTEM = ("system", "system_prompt")
HISTORY = "history"
TOOLS = "tools"
FUNCTIONS = "functions"
DOCUMENTS = "documents"
TEMPLATE_KWARGS = "chat_template_kwargs"
DESIRABLE = ("label", "kto_tag")
CHOICES = "choices"
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
RECORD_FIELDS = frozenset(
    (*MESSAGES, *PROMPT, *PROMPT_INPUT, *ANSWER, *CHOSEN, *REJECTED, *SYSTEM, HISTORY, TOOLS)
)

# The fields of a message.
ROLE = ("role", "from")
CONTENT = ("content", "value", "text")
THOUGHT = ("reasoning_content", "reasoning", "thinking")
WEIGHT = ("weight", "loss_weight")  # A weight of 1 is the usual one, and changes nothing.
LEARNED = ("train", "trainable", "training", "loss", "loss_mask", "step_loss_mask")
NOT_LEARNED = ("masked",)
PARTLY_LEARNED = ("train_detail", "training_detail")

# The types of a content's parts.
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("thinking", "reasoning")
CALL_PARTS = ("tool_call", "function_call")

ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt", "bing", "bard"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is a call, as JSON.
