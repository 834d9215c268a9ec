"""--objective reward: a model that scores a conversation's last answer."""
